"""The MX formats and nvfp4, against NumPy, gfloat and torchao."""

import gfloat
import gfloat.formats
import numpy as np
import pytest
import quant_reference as ref
import torch
from quant_checks import assert_holds
from toolkit import assert_same, bits
from torchao.prototype.mx_formats import mx_tensor as mx
from torchao.prototype.mx_formats import nvfp4_tensor as nv

import lowp_sycl as lp

F32 = np.float32
MODES = ["floor", "ceil", "even", "rceil"]
#: (shape, axis): one kernel with 1, 3, 9, 17 and many blocks, short blocks, other axes.
LAYOUTS = [
    *[((32 * blocks,), -1) for blocks in (1, 3, 9, 17)],
    ((41, 576), -1),
    *[((5, length), -1) for length in (1, 7, 16, 33, 100)],
    ((96, 20), 0),
    ((3, 70, 5), 1),
]


def edge_blocks(name):
    """Blocks whose maxima lie around every threshold of every mode, at every float32 exponent."""
    top = 127 / 64 if name == "mxint8" else float(ref.info(ref.MX[name]).max)
    marks = F32([1, 2 * np.frexp(top)[0], *(2 - 2.0**-k for k in (2, 3, 4, 7))])
    with np.errstate(over="ignore"):
        peaks = np.ldexp(marks[:, None], np.arange(-149, 128)).astype(F32)
    steps = np.array([-1, 0, 1, 2, 5, 40, 200])
    peaks = np.clip(peaks.view("i4").reshape(-1, 1) + steps, 0, 0x7F7FFFFF).astype("i4").view(F32)
    rng = np.random.default_rng(0)
    blocks = peaks.reshape(-1, 1) * (rng.integers(-256, 257, (peaks.size, 32)) / 256).astype(F32)
    blocks[np.arange(peaks.size), rng.integers(0, 32, peaks.size)] = peaks.ravel()
    blocks[::2] *= -1
    return blocks


@pytest.mark.parametrize("name", ref.MX)
def test_every_layout(name, device):
    for shape, axis in LAYOUTS:
        x = ref.weights(shape)
        q = lp.quantize(x, name, axis=axis, device=device)
        assert (q.axis, q.block_size) == (axis % x.ndim, 32)
        assert_holds(q, *ref.mx(x, name, axis))


@pytest.mark.parametrize("name", ref.MX)
def test_modes_at_their_thresholds(name, device):
    x = edge_blocks(name)
    for mode in MODES:
        q = lp.quantize(x, name, scale_mode=mode, device=device)
        assert_holds(q, *ref.mx(x, name, -1, mode))
        across = lp.quantize(x.T, name, axis=0, scale_mode=mode, device=device)
        assert_same(across.codes().T, q.codes())
        assert_same(across.scale.T, q.scale)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_16_bit_values(dtype, device):
    codes = np.arange(1 << 16).astype("u2").view(np.dtype(dtype))
    with np.errstate(invalid="ignore"):
        x = codes[np.isfinite(codes.astype(F32))].reshape(-1, 64)
    for name in ref.MX:
        assert_holds(lp.quantize(x, name, device=device), *ref.mx(x, name), None, dtype)
    x = ref.weights((9, 64), dtype)
    assert_holds(lp.quantize(x, "nvfp4", device=device), *ref.nvfp4(x)[:2], None, dtype)


def test_work_group_limits(gpu_group):
    x = ref.weights((41, 576))
    assert_holds(lp.quantize(x, "mxfp4"), *ref.mx(x, "mxfp4"))
    assert_holds(lp.quantize(x, "nvfp4"), *ref.nvfp4(x)[:2])


@pytest.mark.parametrize("name", ref.MX)
def test_against_gfloat(name):
    block_format = getattr(gfloat.formats, "format_info_" + name.replace("mxfp4", "mxfp4_e2m1"))
    x = np.concatenate(
        [ref.weights((40, 32)), edge_blocks(name)[::97], np.full((1, 32), -1.999, F32)]
    )
    q = lp.quantize(x, name)
    assert_holds(q, *ref.mx(x, name))
    for block, scale, codes in zip(x.astype("f8"), bits(q.scale), bits(q.codes()), strict=True):
        wanted = gfloat.compute_scale_amax(block_format.etype.emax, block)
        expected = list(gfloat.encode_block(block_format, wanted, block / wanted))
        assert [*scale, *codes] == expected


def test_the_exponent_is_taken_before_narrowing(device):
    q = lp.quantize(np.full(32, 1.999, F32), "mxfp8_e4m3", device=device)
    assert list(bits(q.scale)) == [119]
    assert (lp.dequantize(q) == 1.75).all()


@pytest.mark.parametrize("name", ref.MX)
def test_zero_and_non_finite_blocks(name, device):
    x = ref.weights((5, 32))
    x[0], x[1, 3], x[2, 31], x[3, 0] = 0, np.nan, np.inf, -np.inf
    for mode in MODES:
        for axis, data in (1, x), (0, x.T):
            options = {"axis": axis, "scale_mode": mode, "device": device}
            with pytest.raises(lp.LowpValueError, match=r"x\[1, 3\] is nan|x\[0, 3\] is -inf"):
                lp.quantize(data, name, **options)
            q = lp.quantize(data, name, check=False, **options)
            values = np.moveaxis(lp.dequantize(q), axis, 1)
            assert list(bits(q.scale).ravel()[:4]) == [0, 255, 255, 255]
            assert not values[0].any() and np.isnan(values[1:4]).all()
            assert np.isfinite(values[4]).all()


def test_nvfp4(device):
    for shape, axis in LAYOUTS:
        for size in 1e-25, 1, 1e30:
            x = ref.weights(shape) * F32(size)
            x[..., 16:32] *= F32(1e-6)
            q = lp.quantize(x, "nvfp4", axis=axis, device=device)
            codes, scale, tensor_scale = ref.nvfp4(x, axis)
            assert_same(q.tensor_scale, tensor_scale)
            assert_holds(q, codes, scale)


@pytest.mark.parametrize("size", [0, 1e-45, 1e-38])
def test_nvfp4_of_zero_and_tiny_values(size, device):
    q = lp.quantize(np.linspace(-size, size, 32).astype(F32), "nvfp4", device=device)
    assert 0 < q.tensor_scale < np.inf and np.isfinite(q.scale.astype(F32)).all()
    assert not lp.dequantize(q).any()


@pytest.mark.parametrize("name", [name for name in ref.MX if name != "mxint8"])
def test_against_torchao(name):
    element = {
        "mxfp8_e4m3": torch.float8_e4m3fn,
        "mxfp8_e5m2": torch.float8_e5m2,
        "mxfp4": torch.float4_e2m1fn_x2,
    }.get(name, name.removeprefix("mx"))
    x = np.concatenate([ref.weights((2000, 32)), edge_blocks(name), np.zeros((1, 32), F32)])
    for mode in MODES:
        q = lp.quantize(x, name, scale_mode=mode)
        assert_holds(q, *ref.mx(x, name, -1, mode))
        scale, data = mx.to_mx(torch.from_numpy(x), element, 32, mx.ScaleCalculationMode(mode))
        assert_same(bits(q.scale), scale.view(torch.uint8).numpy())
        # Under the scale 2^-127, torchao divides by another number than the one it stores.
        sound = (bits(q.scale)[:, 0] > 0) | ~x.any(axis=1)
        ours = bits(q.codes()) if "fp6" in name else q.data
        assert_same(ours[sound], data.view(torch.uint8).numpy()[sound])


def test_nvfp4_against_torchao():
    x = ref.weights((300, 512))
    x[5], x[6] = 0, x[6] * F32(1e-7)
    tensor_scale = nv.per_tensor_amax_to_scale(torch.from_numpy(x).abs().max())
    scale, data = nv.nvfp4_quantize(torch.from_numpy(x), 16, tensor_scale)
    q = lp.quantize(x, "nvfp4")
    assert_holds(q, *ref.nvfp4(x)[:2])
    assert_same(q.tensor_scale, tensor_scale.numpy())
    assert_same(bits(q.scale), scale.view(torch.uint8).numpy())
    assert_same(q.data, data.numpy())
