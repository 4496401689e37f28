"""lowp-sycl evaluate."""

from __future__ import annotations

import argparse
import json

from lowp_sycl._extras import imported
from lowp_sycl.cli import long_job
from lowp_sycl.cli.text import for_terminal
from lowp_sycl.hf.hub import located
from lowp_sycl.runtime.devices import queue_for

JSON_VERSION = 1


def run(arguments: argparse.Namespace) -> int:
    model, original = located(arguments.model), located(arguments.against)
    evaluate, queue = imported("lowp_sycl.hf.evaluation").evaluate, queue_for(arguments.device)
    with long_job.stoppable(), long_job.progress_line("evaluating ") as show:
        found = evaluate(model, original, arguments.text, arguments.chunks, queue, show)
    if arguments.output == "json":
        names = {name: str(getattr(arguments, name)) for name in ("model", "against", "text")}
        report = {"version": JSON_VERSION, **names, "tokens": found.tokens}
        for name in found._fields[1:]:
            report[name], report[f"{name}_error"] = getattr(found, name)
        print(json.dumps(report, indent=1))
        return 0
    print(
        for_terminal(f"{arguments.model} against {arguments.against}, on {found.tokens:,} tokens")
    )
    for label, (value, error), style in (
        ("KL divergence", found.kl_divergence, ".5f"),
        ("perplexity", found.perplexity, ".3f"),
        ("the original's", found.original_perplexity, ".3f"),
        ("same top token", found.same_top_token, ".2%"),
    ):
        print(f"{label:15}{value:10{style}} +- {error:{style}}")
    return 0
