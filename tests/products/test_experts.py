"""lp.linear with experts. The runner's cases cover more formats."""

import numpy as np
import pytest
from row_checks import normal
from toolkit import assert_same

import lowp_sycl as lp
from lowp_sycl.products import experts as routing

W = normal((5, 21, 64), "f4")
STACKS = {
    "floats": lambda: W.astype("f2"),
    "by columns": lambda: W.swapaxes(1, 2).copy().swapaxes(1, 2),
    "q8_0": lambda: lp.quantize(W, "q8_0"),
    "nvfp4": lambda: lp.quantize(W, "nvfp4"),
    "by rows": lambda: lp.quantize(W, "int8", axis=1),
    "2-D blocks": lambda: lp.quantize(W, "float8_e4m3fn:8x32"),
}


@pytest.mark.parametrize("stack", STACKS)
def test_each_result_has_the_bits_of_its_own_product(stack, device, replan):
    replan(routing, "_MAX_PAIRS", 20)
    w = STACKS[stack]()
    for tokens in 1, 13:
        chosen = np.random.default_rng(tokens).integers(5, size=(tokens, 3))
        x, bias = normal((tokens, 3, 64), "f2"), normal((tokens, 3, 21), "f4")
        for given in x, x[:, 0]:
            rows = np.broadcast_to(given.reshape(tokens, -1, 64), x.shape)
            each = [
                lp.linear(rows[i], w[int(chosen[i])], bias[i], device=device)
                for i in np.ndindex(chosen.shape)
            ]
            found = lp.linear(given, w, bias, experts=chosen, device=device)
            assert_same(found, np.reshape(each, bias.shape))


@pytest.mark.parametrize("bad", [5, -1, 1 << 32])
@pytest.mark.parametrize("tokens", [1, 9])
def test_an_expert_out_of_range_is_an_error(bad, tokens, device):
    chosen = np.zeros((tokens, 2), int)
    chosen[-1, 1] = bad
    for given in chosen, lp.asarray(chosen, device=device):
        with pytest.raises(lp.LowpIndexError, match=rf"experts\[{tokens - 1}, 1\] is {bad}"):
            lp.linear(W[0, :tokens], lp.quantize(W, "q8_0"), experts=given, device=device)


def test_shapes():
    assert lp.linear(W[0, :0], W, experts=np.zeros((0, 2), int)).shape == (0, 2, 21)
    assert lp.linear(W[:2, :3], W, experts=np.zeros((2, 3, 4), "u1")).shape == (2, 3, 4, 21)
    for x, w, message in (W[0], W[0], "stack of matrices"), (W[0], W, r"\(n, used, k\)"):
        with pytest.raises(lp.LowpValueError, match=message):
            lp.linear(x, w, experts=[[0, 1]])
    with pytest.raises(lp.LowpValueError, match=r"pass lp\.get_rows\(bias, experts\)"):
        lp.linear(W[0, :1], W, W[:, :, 0], experts=[[0, 1]])
