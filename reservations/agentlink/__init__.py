"""The agents' endpoints."""
