"""Starts and installs the server."""
