"""One function for each action: lock, check, write, audit, notify."""
