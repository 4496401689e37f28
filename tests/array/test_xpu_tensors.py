"""The path of XPU tensors, with dpnp's arrays on PoCL as the DLPack producer.

torch's CPU build has no XPU, so a subclass stands in for its tensors. DLPack, the kernels and the
memory are real; torch's streams, its allocator and its import of device memory are not.
"""

import pickle
from types import SimpleNamespace

import dpnp
import numpy as np
import pytest
import torch
from toolkit import assert_same

import lowp_sycl as lp
from lowp_sycl.runtime import interop, submission

VALUES = np.arange(-64, 64, dtype="f4").reshape(4, 32)
TORCHS_MEMORY = []


def is_torchs(x):
    return x.untyped_storage().data_ptr() in [memory.data_ptr() for memory in TORCHS_MEMORY]


class OnXpu(torch.Tensor):
    """`integers` is a dpnp array of the bits. The tensor itself only supplies type and shape."""

    is_xpu, is_cpu, device = True, False, torch.device("xpu", 0)
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, integers, dtype):
        tensor = torch.empty(integers.shape, dtype=dtype).as_subclass(cls)
        tensor.integers = integers
        return tensor

    def __init__(self, *_):
        pass

    def view(self, dtype):
        return OnXpu(self.integers, dtype)

    def untyped_storage(self):
        memory = self.integers.get_array().usm_data
        return SimpleNamespace(data_ptr=lambda: memory._pointer, memory=memory)

    def set_(self, storage, offset, shape, strides):
        array = interop.dpnp.usm_ndarray(
            shape, self.integers.dtype, strides, storage.memory, offset
        )
        return OnXpu(dpnp.asarray(array), self.dtype)

    def clone(self):
        copy = torch.empty(self.shape, dtype=self.dtype, device=self.device)
        copy.integers[...] = self.integers
        return copy

    def __dlpack__(self, **options):
        assert not self.dtype.is_floating_point, "dpnp imports no bfloat16 or fp8"
        return self.integers.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.integers.__dlpack_device__()

    def values(self):
        return dpnp.asnumpy(self.integers).view(str(self.dtype).removeprefix("torch."))


@pytest.fixture
def stream(monkeypatch, pocl):
    """What is in its list happens only when it is waited for."""
    pending = []

    def synchronize():
        while pending:
            pending.pop()()

    def from_dlpack(x):
        return OnXpu(dpnp.from_dlpack(x), getattr(torch, x.dtype.name))

    def empty(*shape, dtype, device=None, on_cpu=torch.empty):
        if device != OnXpu.device:
            return on_cpu(*shape, dtype=dtype, device=device)
        x = OnXpu(dpnp.empty(*shape, dtype=f"i{dtype.itemsize}", device=pocl), dtype)
        TORCHS_MEMORY.append(x.untyped_storage())
        return x

    monkeypatch.setattr(torch, "empty", empty)
    monkeypatch.setattr(torch, "from_dlpack", from_dlpack)
    monkeypatch.setattr(torch.xpu, "is_available", lambda: True)
    waiter = SimpleNamespace(synchronize=synchronize)
    monkeypatch.setattr(torch.xpu, "current_stream", lambda device: waiter)
    return pending


@pytest.fixture
def tensor(pocl, stream):
    def make(name):
        host = VALUES.astype(name)
        return OnXpu(
            dpnp.asarray(host.view(f"i{host.itemsize}"), device=pocl), getattr(torch, name)
        )

    return make


@pytest.mark.parametrize("name", ["float32", "bfloat16", "float8_e4m3fn"])
def test_in_and_out_without_a_copy(name, tensor):
    x, expected = tensor(name), VALUES.astype(name)
    y = lp.neg(x)
    assert (type(y), y.dtype) == (OnXpu, x.dtype) and is_torchs(y)
    assert_same(y.values(), -expected)
    part = OnXpu(x.integers[1:, ::2], x.dtype)
    assert lp.neg(part, out=part) is part
    expected[1:, ::2] = -expected[1:, ::2]
    assert_same(x.values(), expected)
    lp.asarray(x)[0, 0] = 2
    assert_same(x.values(), expected)


def test_both_sides_wait(tensor, stream):
    x = tensor("float32")
    stream.append(lambda: x.integers.fill(0))
    y = lp.exp(x)
    assert not submission.in_flight
    assert_same(y.values(), np.ones_like(VALUES))
    for read in lambda: lp.asarray(x, "bfloat16"), lambda: lp.add(x, lp.asarray(x)):
        read()
        assert not submission.in_flight


def test_beside_other_kinds(tensor):
    x = tensor("float32")
    assert_same(lp.add(torch.from_numpy(VALUES), x).values(), 2 * VALUES)
    assert isinstance(lp.cast(x, "float4_e2m1fn"), lp.Array)
    with pytest.raises(ValueError, match="different queues"):
        lp.add(x, lp.asarray(VALUES))


def test_a_quantized_stays_there(tensor, pocl):
    q, expected = lp.quantize(tensor("bfloat16"), "mxfp4"), lp.quantize(VALUES, "mxfp4")
    moved = lp.quantize(torch.from_numpy(VALUES), "mxfp4").to(pocl)
    for same in q, moved, pickle.loads(pickle.dumps(q)):
        assert type(same.data) is type(same.scale) is OnXpu and is_torchs(same.data)
        assert_same(lp.dequantize(same[1:3]).values(), lp.dequantize(expected[1:3]))
        assert same[1:3].data.untyped_storage().data_ptr() == same.data.untyped_storage().data_ptr()
        assert_same(lp.dequantize(same).values(), lp.dequantize(expected))


def test_to_torch_copies_into_torchs_memory(stream, pocl):
    array = lp.asarray(VALUES, "bfloat16", device=pocl)
    copy = lp.to_torch(array[1:])
    array[1] = 7
    assert is_torchs(copy)
    assert_same(copy.values(), VALUES[1:].astype("bfloat16"))


def test_memory_that_torch_refuses_is_copied_to_the_cpu(monkeypatch, pocl):
    monkeypatch.setattr(torch.xpu, "is_available", lambda: True)
    assert_same(lp.to_torch(lp.asarray(VALUES, device=pocl)).numpy(), VALUES)
