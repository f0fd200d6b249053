"""`labctl-agent`, the root daemon on each host."""
