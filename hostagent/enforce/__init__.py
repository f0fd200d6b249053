"""Carries the plan out: gates, signals, quarantines and orders."""
