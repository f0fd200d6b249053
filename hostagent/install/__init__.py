"""`setup`, `enforce`, `selftest` and the other commands that an admin types."""
