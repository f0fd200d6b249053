"""Reaching this host's agent, and the server."""
