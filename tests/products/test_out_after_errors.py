"""A call that raises leaves its `out` as it was."""

import numpy as np
import pytest
from row_checks import normal
from toolkit import assert_same

import lowp_sycl as lp

X = normal((2, 4, 32), "f4")


@pytest.mark.parametrize(
    ("name", "value"), [("int8", np.nan), ("nvfp4", np.inf), ("q8_0", np.nan), ("q4_0", 1e9)]
)
def test_quantize(name, value, device):
    q, x = lp.quantize(X, name, device=device), X * 2
    x[1, 3, 31] = value
    with pytest.raises(lp.LowpValueError, match=r"x\[1, 3, "):
        lp.quantize(x, name, out=q)
    assert_same(lp.dequantize(q), lp.dequantize(lp.quantize(X, name)))


@pytest.mark.parametrize(
    ("shape", "call"),
    [
        ((2, 32), lambda k, out: lp.get_rows(X[0], k, out=out)),
        ((1, 2, 4), lambda k, out: lp.linear(X[0, :1], X, experts=k.reshape(1, 2), out=out)),
        ((2, 1, 4, 32), lambda k, out: lp.attention(*[X[:, None]] * 3, length=k, out=out)),
    ],
)
def test_a_bad_index_on_the_device(shape, call):
    out = np.full(shape, 7, "f4")
    with pytest.raises(lp.LowpIndexError, match=r"1\] is 9"):
        call(lp.asarray([1, 9]), out)
    assert (out == 7).all()
