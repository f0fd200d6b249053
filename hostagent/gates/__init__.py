"""What keeps all but a device's holder from opening it."""
