"""Write lowp_sycl/check/ggml_hashes.json from a libggml that was built without FMA contraction.

    python tools/record_ggml_hashes.py LLAMA_PREFIX

No kernel of ours has a part in it.
"""

from __future__ import annotations

import contextlib
import json
import sys

from lowp_sycl.check import ggml_hashes
from lowp_sycl.check.cases import quantized
from lowp_sycl.check.cases.case import NotApplicable
from lowp_sycl.check.judge import digest
from lowp_sycl.check.libggml import Ggml


def computed(ggml: Ggml) -> dict[str, list[str]]:
    hashes = {}
    for case in quantized.standard():
        with contextlib.suppress(NotApplicable):
            by_ggml = case.by_ggml(ggml)
            inputs = case.inputs(0)
            hashes[case.name] = [digest(inputs), digest([by_ggml(inputs)])]
    return hashes


if __name__ == "__main__":
    (library,) = sys.argv[1:]
    rows = [f"{json.dumps(name)}: {json.dumps(h)}" for name, h in computed(Ggml(library)).items()]
    ggml_hashes.PATH.write_text("{\n" + ",\n".join(rows) + "\n}\n")
    print(f"{len(rows)} cases in {ggml_hashes.PATH}")
