"""labctl's version numbers. This imports nothing, so that `labctl run` can afford it."""

RELEASE = "0.2.0"

# Of all that the command, the agent and the server say to each other. `features` has what each one added.
PROTOCOL = 2
OLDEST_PROTOCOL = 1
PROTOCOL_HEADER = "Labctl-Protocol"
