"""Serves this host's users: the socket, and the shell hook's files."""
