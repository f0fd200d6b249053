"""What the agent knows and remembers."""
