"""Finds what is on each device, and whose it is."""
