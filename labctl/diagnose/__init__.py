"""What `doctor` and `explain` know."""
