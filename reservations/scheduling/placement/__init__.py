"""Which devices a booking gets, and when."""
