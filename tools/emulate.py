"""Run a command with the rig's strict emulator as its GPU, and so as its default device.

    python tools/emulate.py [--reversed] [--no-fp16] [--idle]
                            [--matrix-units {8,16} [--truncating]] -- COMMAND...

Modules are translated at their first use, and kept in the user's cache. A fault of a kernel is
described on standard error, and its launch raises lp.DeviceError.
"""

from __future__ import annotations

import argparse
import os

from rig import build


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--reversed", action="store_true", help="run items from the last down")
    parser.add_argument("--no-fp16", action="store_true", help="as a GPU without the fp16 aspect")
    parser.add_argument("--idle", action="store_true", help="execute nothing, to time the host")
    parser.add_argument(
        "--matrix-units",
        type=int,
        choices=(8, 16),
        default=0,
        help="as a GPU with matrix units of this width: 8 for Arc A, 16 for Battlemage",
    )
    parser.add_argument("--truncating", action="store_true", help="they round toward zero")
    parser.add_argument("command", nargs="+", metavar="COMMAND")
    arguments = parser.parse_args()
    if arguments.truncating and not arguments.matrix_units:
        parser.error("--truncating needs --matrix-units")
    added = build.variables("idle" if arguments.idle else "emulator")
    added |= build.switches(
        arguments.reversed, not arguments.no_fp16, arguments.matrix_units, arguments.truncating
    )
    try:
        os.execvpe(arguments.command[0], arguments.command, {**os.environ, **added})
    except OSError as error:
        parser.error(f"{arguments.command[0]}: {error.strerror}")


if __name__ == "__main__":
    main()
