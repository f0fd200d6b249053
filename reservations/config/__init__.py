"""Settings, the data folder and keys."""
