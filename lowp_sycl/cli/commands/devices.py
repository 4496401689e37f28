"""lowp-sycl devices."""

from __future__ import annotations

import argparse
import json

from lowp_sycl._text import for_terminal
from lowp_sycl.check.device_facts import device_facts
from lowp_sycl.check.results import describe_listed
from lowp_sycl.cli import absent_gpus
from lowp_sycl.cli.long_job import notice
from lowp_sycl.runtime.devices import capabilities, devices, probed


def run(arguments: argparse.Namespace) -> int:
    # Before anything that can fail, since with no device at all they are needed most.
    for reason in absent_gpus.reasons(probed()):
        notice(reason)
    default = capabilities()
    found = [{**describe_listed(caps), "default": caps == default} for caps in devices()]
    if arguments.json:
        print(json.dumps(found, indent=1))
        return 0
    for device in found:
        title = f"{device['filter_string']}  {device['name']}{'  (default)' * device['default']}"
        print(for_terminal(title))
        for label, text in device_facts(device).items():
            print(for_terminal(f"  {label:18}{text}"))
    return 0
