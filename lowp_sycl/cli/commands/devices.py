"""lowp-sycl devices."""

from __future__ import annotations

import argparse
import json
from typing import Any

from lowp_sycl.check.device_facts import device_facts
from lowp_sycl.check.results import describe_device
from lowp_sycl.cli.text import for_terminal
from lowp_sycl.runtime.context import context_for
from lowp_sycl.runtime.devices import capabilities, devices


def register(commands: Any) -> None:
    parser = commands.add_parser("devices", help="list the devices and what they can do")
    parser.add_argument("--json", action="store_true", help="print a JSON list")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    default = capabilities()
    found = [
        {**describe_device(context_for(caps)), "default": caps == default} for caps in devices()
    ]
    if arguments.json:
        print(json.dumps(found, indent=1))
        return 0
    for device in found:
        title = f"{device['filter_string']}  {device['name']}{'  (default)' * device['default']}"
        print(for_terminal(title))
        for label, text in device_facts(device).items():
            print(for_terminal(f"  {label:18}{text}"))
    return 0
