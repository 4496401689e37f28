"""Inputs for the tests of ggml's formats: float32, in rows of 256."""

import functools

import ml_dtypes  # noqa: F401  (lets safetensors read bfloat16)
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors import safe_open

IQ4_LEVELS = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113])


def rows(*parts):
    return np.concatenate([np.asarray(part, np.float32).reshape(-1, 256) for part in parts])


def gaussian(shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def real_weights():
    path = hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "model.safetensors")
    names = ["embed_tokens", "layers.0.self_attn.q_proj", "layers.11.mlp.down_proj"]
    with safe_open(path, "np") as model:
        return rows(*(model.get_tensor(f"model.{name}.weight")[:128] for name in names))


def heavy_tails():
    random = np.random.default_rng(1)
    shape = 200, 256
    sub_block_sizes = np.exp2(random.integers(-20, 4, (200, 16))).repeat(16, axis=1)
    return rows(
        random.standard_t(2, shape),
        np.clip(random.standard_cauchy(shape), -6e4, 6e4),
        gaussian(shape) * sub_block_sizes,
        gaussian(shape, 1) * (random.random(shape) < 0.05),
    )


def one_sided():
    offsets = np.linspace(-30, 30, 101)[:, None]
    noise = gaussian((101, 256))
    return rows(abs(noise), -abs(noise), noise + offsets, noise * 1e-4 + offsets)


def constant():
    values = np.concatenate([[1, -1, 0.1, -0.1, 6e4, -6e4, 1e-6, -1e-6], gaussian(24)])
    return rows(values.repeat(256), values.repeat(32), values.repeat(16))


def zeros():
    random = np.random.default_rng(2)
    signed = np.where(random.random((8, 256)) < 0.5, 0.0, -0.0)
    gaps = [
        np.where(
            (random.random((16, 256 // run)) < 0.5).repeat(run, axis=1), gaussian((16, 256)), 0
        )
        for run in (16, 32)
    ]
    return rows(np.zeros(256), -np.zeros(256), signed, *gaps, np.eye(256)[::7], -np.eye(256)[::9])


def _scaled(exponents):
    noise = np.random.default_rng(3).uniform(-1, 1, (3, len(exponents), 256))
    noise[1], noise[2] = abs(noise[1]), -abs(noise[2])
    return rows(noise * np.exp2(exponents)[:, None])


def tiny():
    """Down to where a scale's reciprocal overflows."""
    return _scaled(np.arange(-118, -10, 0.5))


def smallest():
    return _scaled(np.arange(-149, -118, 0.5))


def large():
    """Up to what every format holds."""
    return _scaled(np.arange(8, 15.75, 0.25))


def huge():
    """Most of these overflow a half scale."""
    return _scaled(np.arange(15, 32, 0.25))


def ties():
    """Values midway between codes, the floats next to those, and extremes of both signs."""
    random = np.random.default_rng(4)

    def blocks(choices, *extremes):
        x = random.choice(choices, (32, 32)).astype(np.float32)
        exact = np.concatenate([x, np.nextafter(x, np.inf), np.nextafter(x, -np.inf)])
        exact[:, : len(extremes)] = extremes
        shuffled = random.permuted(exact, axis=1)
        return rows(shuffled, shuffled * -0.25, shuffled * np.float32(0.3))

    return rows(
        *(blocks(np.arange(0.5 - top, top, 0.5), -top) for top in (1, 4, 8, 16, 32, 127)),
        *(blocks(np.arange(0.5 - top, top, 0.5), -top, top) for top in (1, 4, 8, 16, 32)),
        *(blocks(np.arange(0.5, top, 0.5), 0, top) for top in (3, 15, 31)),
        blocks(np.arange(-7.75, 8, 0.25), 4),
        blocks((IQ4_LEVELS[1:] + IQ4_LEVELS[:-1]) / 2, -127),
    )


#: What every format takes with check=True.
ORDINARY = [real_weights, heavy_tails, one_sided, constant, zeros, tiny, large, ties]


@functools.cache
def made(case):
    x = case()
    x.flags.writeable = False
    return x


@functools.cache
def sample():
    """Some rows of every kind, for the searches that are slow in libggml."""
    kinds = [*ORDINARY, smallest, huge]
    return rows(*(made(case)[:: 1 if case in (constant, zeros) else 5] for case in kinds))


def importance(shape, holes=False):
    """Weights over several orders of magnitude. `holes` zeroes half of them, and 64 in a row."""
    random = np.random.default_rng(6)
    weights = np.exp(2 * random.standard_normal(shape)).astype(np.float32)
    if holes:
        weights[random.random(shape) < 0.5] = weights[..., 32:96] = 0
    return weights
