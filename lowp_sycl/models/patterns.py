"""Matches names against regular expressions that came from a file.

A short pattern can take for ever, and Python can cut a match short only in its main thread. So the
matches run in a child process, which is killed if one of them takes too long.
"""

from __future__ import annotations

import json
import subprocess
import sys
from collections.abc import Sequence

from lowp_sycl.errors import LowpValueError

#: Of processor time, for one pattern on one name. A usual one takes a few microseconds.
PATIENCE_SECONDS = 0.25

# It prints a line for each pattern: the places of the names that match, or why there are none.
_CHILD = f"""
import json, re, signal, sys
patterns, names = json.load(sys.stdin)
for pattern in patterns:
    try:
        found = []
        signal.setitimer(signal.ITIMER_VIRTUAL, 8 * {PATIENCE_SECONDS})
        match = re.compile(pattern).match
        for place, name in enumerate(names):
            signal.setitimer(signal.ITIMER_VIRTUAL, {PATIENCE_SECONDS})
            found += [place] * bool(match(name))
    except Exception as error:
        found = str(error)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    print(json.dumps(found), flush=True)
"""


def matching(patterns: Sequence[str], names: Sequence[str]) -> dict[str, set[str]]:
    """For each pattern, the names whose start it matches."""
    if not patterns:
        return {}
    child = subprocess.run(
        [sys.executable, "-I", "-S", "-W", "ignore", "-c", _CHILD],
        input=json.dumps([patterns, names]).encode(),
        stdout=subprocess.PIPE,
        check=False,
    )
    answers = [*map(json.loads, child.stdout.splitlines()), "it takes too long to match a name"]
    found = {}
    for pattern, answer in zip(patterns, answers, strict=False):
        if isinstance(answer, str):
            raise LowpValueError(f"the pattern {pattern[:80]!r} cannot be used: {answer}")
        found[pattern] = {names[place] for place in answer}
    return found
