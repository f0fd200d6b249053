"""Puts reservations on devices, and moves them through time."""
