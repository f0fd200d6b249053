"""`labctl-server`."""
