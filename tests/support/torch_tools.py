"""Helpers for the tests on PyTorch."""

import torch

_generator = torch.Generator().manual_seed(3)


def normal(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=_generator).to(dtype)


def as_numpy(x):
    """The same values and type, by way of Python's floats."""
    return x.double().numpy().astype(str(x.dtype).removeprefix("torch."))


def assert_equal(actual, expected):
    """A tensor of the same type, shape and values."""
    assert type(actual) is torch.Tensor
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert torch.equal(actual.double(), expected.double())
