"""What every service uses."""
