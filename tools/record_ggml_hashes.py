"""Write lowp_sycl/check/ggml_hashes.json from a libggml that was built without FMA contraction.

    python tools/record_ggml_hashes.py LLAMA_PREFIX

No kernel of ours has a part in it.
"""

from __future__ import annotations

import contextlib
import json
import sys

from lowp_sycl.check import ggml_hashes
from lowp_sycl.check.backends.ggml import GgmlBackend
from lowp_sycl.check.cases import quantized
from lowp_sycl.check.judge import digest
from lowp_sycl.check.libggml import Ggml
from lowp_sycl.check.request import NotApplicable
from lowp_sycl.check.rounding import round_once, widen
from lowp_sycl.runtime.context import context_of
from lowp_sycl.runtime.devices import queue_for


def computed(ggml: Ggml) -> dict[str, list[str]]:
    hashes, backend = {}, GgmlBackend(ggml, context_of(queue_for(None)))
    for case in (case for case in quantized.standard() if case.fmt.ggml_type):
        with contextlib.suppress(NotApplicable):
            inputs = case.inputs(0)
            job = backend.job(case.ggml_request(backend.context, inputs))
            job.call()
            theirs = job.read()[case.output]
            if case.function == "dequantize":
                theirs = round_once(widen(theirs), case.dtype.numpy)
            hashes[case.name] = [digest(inputs), digest([theirs])]
    return hashes


if __name__ == "__main__":
    (library,) = sys.argv[1:]
    rows = [f"{json.dumps(name)}: {json.dumps(h)}" for name, h in computed(Ggml(library)).items()]
    ggml_hashes.PATH.write_text("{\n" + ",\n".join(rows) + "\n}\n")
    print(f"{len(rows)} cases in {ggml_hashes.PATH}")
