"""The `labctl` command."""
