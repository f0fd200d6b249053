"""What people do to reservations."""
