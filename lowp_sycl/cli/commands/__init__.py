"""The commands. Each module has `run`, a function from the parsed arguments to the exit status."""
