"""The subcommands. Each module has `register(commands)`, which adds its parsers to argparse's
subparsers and sets `run` on each: a function from the parsed arguments to the exit status."""
