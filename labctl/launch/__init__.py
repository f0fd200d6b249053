"""From `labctl run` to the user's command. Every job pays for what these modules import."""
