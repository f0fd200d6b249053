"""What the command, the agent and the server share. It uses the standard library alone."""
