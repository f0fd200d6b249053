"""One module for each command. Those that begin with _ are shared by several."""
