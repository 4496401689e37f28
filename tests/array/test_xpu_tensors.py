"""The path of XPU tensors, with dpnp's arrays on PoCL as the DLPack producer.

torch's CPU build has no XPU, so a subclass stands in for its tensors, and an in-order queue of
dpctl's for its stream. DLPack, the kernels and the memory are real; torch's allocator and its
import of device memory are not.
"""

import contextlib
import pickle
import threading
import weakref
from types import SimpleNamespace

import dpctl
import dpnp
import numpy as np
import pytest
import torch
from toolkit import assert_same

import lowp_sycl as lp
from lowp_sycl.array import repeats, tensors
from lowp_sycl.nn.packed import packed, unpacked
from lowp_sycl.runtime import interop
from lowp_sycl.runtime.context import overridden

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

    def data_ptr(self):
        return self.integers.get_array()._pointer

    def stride(self):
        return self.integers.get_array().strides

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
        self.integers.sycl_queue.wait()
        return copy

    def __dlpack__(self, **options):
        assert not self.dtype.is_floating_point, "dpnp imports no bfloat16 or fp8"
        return self.integers.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.integers.__dlpack_device__()

    def values(self):
        torch.xpu.current_stream(self.device).synchronize()
        return dpnp.asnumpy(self.integers).view(str(self.dtype).removeprefix("torch."))


class Stream:
    """As with torch's, neither dpnp nor lowp_sycl is told of the work that a test puts on it."""

    def __init__(self, device):
        home = dpnp.empty(0, dtype="u1", device=device).sycl_queue
        self.queue = dpctl.SyclQueue(home.sycl_context, home.sycl_device, property="in_order")
        self.sycl_queue, self.synchronize = self.queue.addressof_ref(), self.queue.wait

    def copy(self, target, source):
        memories = (x.integers.get_array().usm_data for x in (target, source))
        self.queue.memcpy_async(*memories, source.integers.nbytes)

    @contextlib.contextmanager
    def held_up(self, seconds=60):
        """Nothing on it runs until the block ends, or the time is up. Gives a list that stays
        empty until then."""
        opened, passed, missed, here = threading.Event(), [], [True], threading.get_ident()

        class Gate:
            def __del__(self):
                if threading.get_ident() == here:
                    return missed.append(True)
                passed.append(opened.wait(seconds))

        # dpctl's host task lets go of its objects in the queue's order. It runs the finalizer
        # unless it is so quick that this thread still has the object.
        while missed and missed.pop():
            self.queue._submit_keep_args_alive((Gate(),), [])
        try:
            yield passed
        finally:
            opened.set()


@pytest.fixture
def stream(monkeypatch, pocl):
    """The current one. A test may put another in its place."""
    current = SimpleNamespace(stream=Stream(pocl))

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
    monkeypatch.setattr(torch.xpu, "current_stream", lambda device: current.stream)
    library = tensors._library()
    monkeypatch.setattr(
        tensors, "_library", lambda: library._replace(plain=(OnXpu, *library.plain))
    )
    yield current
    current.stream.synchronize()


@pytest.fixture
def tensor(pocl, stream):
    def make(name):
        host = VALUES.astype(name)
        # torch's allocator, too, frees nothing under a kernel on its stream.
        kept.append(dpnp.asarray(host.view(f"i{host.itemsize}"), device=pocl))
        return OnXpu(kept[-1], getattr(torch, name))

    kept = stream.kept = []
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


def model(x, q):
    hidden = lp.silu(lp.linear(lp.rms_norm(x), unpacked(*packed(q))))
    return lp.clip(lp.matmul(lp.cast(hidden, "float32"), q), -1e9)


@pytest.mark.parametrize("is_repeated", [False, True])
@pytest.mark.parametrize("launch_shape", ["cpu", "gpu"])
def test_calls_run_in_torchs_order_and_never_wait(tensor, stream, pocl, launch_shape, is_repeated):
    with overridden(launch_shape=launch_shape):
        q, source = lp.quantize(tensor("float32"), "q8_0"), tensor("float32")
        expected = model(tensor("float32"), q).values()
        x, seen = (lp.sub(source, source) for _ in range(2))
        if not is_repeated:
            repeats.known.clear()
        with stream.stream.held_up() as passed:
            stream.stream.copy(x, source)
            y = model(x, q)
            stream.stream.copy(seen, y)
            assert not passed
        assert expected.any()
        assert_same(seen.values(), expected)


def test_a_repeated_call_takes_the_stream_that_is_current(tensor, stream, pocl):
    x, first = tensor("float32"), stream.stream
    lp.neg(x).values()
    with first.held_up() as passed:
        stream.stream = Stream(pocl)
        assert_same(lp.neg(x).values(), -VALUES)
        assert not passed


def test_no_tensor_is_held_while_its_kernel_runs(tensor, stream):
    """torch's allocator could not reuse its memory until our next call."""
    lp.neg(tensor("float32")).values()
    for _ in range(2):
        repeats.known.clear()
        x = tensor("float32")
        alive = weakref.ref(x)
        with stream.stream.held_up():
            lp.neg(x), lp.neg(x)
            del x
            assert alive() is None
        stream.stream.synchronize()


READERS = {
    "asnumpy": lp.asnumpy,
    "asarray": lambda x: lp.asnumpy(lp.asarray(x)),
    "quantize": lambda x: lp.dequantize(lp.quantize(x, "int8", scale=1.0)).values(),
    "beside an Array": lambda x: lp.asnumpy(lp.add(x, lp.zeros(1, "float32", device="pocl"))),
    "beside NumPy": lambda x: lp.add(x, np.zeros(1, "f4")).values(),
    "a type that torch lacks": lambda x: lp.asnumpy(lp.cast(x, "float6_e3m2fn")).astype("f4"),
}


@pytest.mark.parametrize("reader", READERS)
def test_work_on_another_queue_waits_for_torch(tensor, stream, reader):
    source = tensor("float32")
    expected = READERS[reader](source)
    x = lp.sub(source, source)
    with stream.stream.held_up(seconds=0.1):
        stream.stream.copy(x, source)
        assert_same(READERS[reader](x), expected)
    assert expected.any()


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
