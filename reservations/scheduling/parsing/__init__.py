"""Times, durations and repeats as people type them."""
