"""TPUs, with the lockfile and the log folder that libtpu shares between users."""
