"""How to find TPU chips and who holds libtpu's lock, for the agent and for `labctl doctor`."""
