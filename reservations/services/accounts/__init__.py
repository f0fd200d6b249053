"""People, projects and how they sign in."""
