"""The runner's cases for filling, copying, packing codes and measuring errors."""

import numpy as np
import pytest

from lowp_sycl.check import cases
from lowp_sycl.check.guards import Guarded
from lowp_sycl.runtime.context import context_for


@pytest.mark.parametrize("op", ["FILL", "CONT", "FROM_CODES", "ERROR"])
def test_they_pass_and_a_change_to_any_output_fails(device, op):
    context = context_for(device)
    chosen = cases.select(cases.standard(), [op], None)
    for case in (case for case in chosen if case.dtype.name in ("float32", "int8")):
        inputs = case.inputs(0)
        outputs = case.prepare(Guarded(context), inputs).read()
        assert not case.judge(context, inputs, outputs).problem
        for name, x in outputs.items():
            zeroed = {**outputs, name: np.zeros_like(x)}
            assert case.judge(context, inputs, zeroed).problem
