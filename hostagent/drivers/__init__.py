"""One driver for each kind of hardware."""
