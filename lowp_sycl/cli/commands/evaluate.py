"""lowp-sycl evaluate."""

from __future__ import annotations

import argparse
import json

from lowp_sycl import jobs
from lowp_sycl._text import for_terminal
from lowp_sycl.cli.long_job import keywords, notice, stoppable


def run(arguments: argparse.Namespace) -> int:
    with stoppable():
        found = jobs.evaluate(**keywords(arguments, "output"))
    for text in found.notices:
        notice(text)
    if arguments.output == "json":
        print(json.dumps(found.as_json(), indent=1))
        return 0
    print(for_terminal(f"{found.model} against {found.against}, on {found.tokens:,} tokens"))
    for label, name, style in (
        ("KL divergence", "kl_divergence", ".5f"),
        ("perplexity", "perplexity", ".3f"),
        ("the original's", "original_perplexity", ".3f"),
        ("same top token", "same_top_token", ".2%"),
    ):
        value, error = getattr(found, name), getattr(found, f"{name}_error")
        print(f"{label:15}{value:10{style}} +- {error:{style}}")
    return 0
