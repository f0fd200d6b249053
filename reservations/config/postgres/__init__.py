"""A database backend: Django's for PostgreSQL, but quick to notice an outage and its end."""
