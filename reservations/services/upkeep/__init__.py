"""Backups, and deleting old rows."""
