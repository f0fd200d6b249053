"""Hosts and devices: their reports, schedules, incidents and orders."""
