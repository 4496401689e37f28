"""The time of a whole interpreter that imports us, beside one that imports dpnp."""

from __future__ import annotations

import compileall
import subprocess
import sys
from functools import partial
from pathlib import Path

from harness import options, race

import lowp_sycl as lp

#: The interpreter's arguments, and the most that it may take, as a part of dpnp's time.
RUNS = {
    "import lowp_sycl": (["-c", "import lowp_sycl"], 1.3),
    "with all its names": (["-c", "from lowp_sycl import *"], 1.3),
    "with all its names, and dpnp": (["-c", "from lowp_sycl import *; import dpnp"], 1.3),
    "lowp-sycl --help": (["-m", "lowp_sycl", "--help"], 0.5),
    "a usage error": (["-m", "lowp_sycl", "quantize", "in.gguf", "out.gguf"], 0.5),
}


def python(*arguments: str) -> None:
    subprocess.run([sys.executable, *arguments], capture_output=True, check=False)


if __name__ == "__main__":
    chosen = options(__doc__)
    # As pip does when it installs.
    compileall.compile_dir(Path(lp.__file__).parent, quiet=1)
    jobs = {name: partial(python, *RUNS[name][0]) for name in filter(chosen.wants, RUNS)}
    seconds = race({**jobs, "dpnp": partial(python, "-c", "import dpnp")}, chosen.rounds)
    for name in jobs:
        part, most = seconds[name] / seconds["dpnp"], RUNS[name][1]
        word = "meets" if part <= most else "MISSES"
        print(f"{name:36} {seconds[name]:5.2f} s  {part:5.2f} of dpnp's time ({word} {most})")
