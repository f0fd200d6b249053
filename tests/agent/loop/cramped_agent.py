"""The real agent, with room for one session per user."""

import sys

from hostagent.local import runs
from hostagent.main import main

runs.SESSIONS_PER_USER = 1
sys.exit(main(sys.argv[1:]))
