"""Processes, accounts, clocks and events, from the kernel."""
