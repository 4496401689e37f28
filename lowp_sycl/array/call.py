"""Call: from users' arrays of any kind to a planned call on Operands, and back."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import dpctl

from lowp_sycl.array import overlap
from lowp_sycl.array.kinds import NUMPY, Adapter, OfKind, adapter_of, refuse_foreign
from lowp_sycl.array.storage import OnDevice, OnHost, Storage
from lowp_sycl.errors import LowpValueError
from lowp_sycl.ops.operand import Operand, download, new_operand, refuse_if_recording, upload
from lowp_sycl.ops.plan import Operands, Output, Planner, planned
from lowp_sycl.runtime import submission
from lowp_sycl.runtime.context import context_of
from lowp_sycl.runtime.devices import DeviceLike, names_queue, queue_for


class Bundle(NamedTuple):
    """Several arrays as one argument `q`, whose operands are called "q.data" and so on."""

    #: The first stands for the kind of them all.
    arrays: Mapping[str, OfKind]
    #: Where the call runs if nothing else says.
    queue: dpctl.SyclQueue | None


class Call:
    """One call of a public function: where it runs, on what, and which kind of array it returns.

        call = Call(device, {"x": x}, out)
        result = call.run(planner, *options)["out"]

    The planner finds each argument under its name. An input that requires a gradient is refused,
    unless the call is no step of a computation and so reads it `as_data`. If the call changes only
    part of `out`, `updated` is that argument's name.

    A step of a computation on XPU tensors runs on torch's own queue, and so needs no wait. It waits
    before and after only for arrays of other kinds, which are in the order of their own `queue`.
    """

    def __init__(
        self,
        device: DeviceLike,
        inputs: Mapping[str, OfKind],
        out: OfKind = None,
        *,
        as_data: bool = False,
        updated: str | None = None,
    ) -> None:
        #: After `run`, also the outputs.
        self.operands: Operands = {}
        self._arguments: dict[str, OfKind] = {}
        #: The name of the first argument of each kind.
        self._kinds: dict[Adapter, str] = {}
        self._inputs: dict[str, Storage] = {}
        self._outputs: dict[str, Storage] = {}
        self._staged: list[tuple[Operand, OnHost]] = []
        self._borrows, self._placed_by = False, ""
        #: That of its arrays, and the one that takes its place for the launches, if any.
        self.queue: Any = None
        self._stream: Any = None
        self._as_data, self._updated, self._may_stream = as_data, updated, not as_data
        plain = bundled = NUMPY
        for name, x in (inputs if out is None else {**inputs, updated or "out": out}).items():
            adapter = self._add(name, x, self._inputs if name in inputs else self._outputs)
            if type(x) is Bundle:
                bundled = adapter if adapter.rank > bundled.rank else bundled
            elif adapter.rank > plain.rank:
                plain = adapter
        #: The kind of the results.
        self.adapter = plain if plain.outranks_bundles or plain.rank > bundled.rank else bundled
        if not self._placed_by:
            self.queue = queue_for(self.queue if device is None else device)
        elif device is not None and not _is_at(self.queue, device):
            raise LowpValueError(
                f"device= is for host input, and {self._placed_by} is on another queue; move it "
                f"with {_advice(self._placed_by, 'device')}"
            )
        self.context = context_of(self._stream or self.queue)
        self._may_stream = bool(self._stream)
        self._wait_for_other_kinds()

    def _wait_for_other_kinds(self) -> None:
        if self._stream and any(not (kind.on_host or kind.has_stream) for kind in self._kinds):
            context_of(self.queue).wait()
            self._borrows = True

    @property
    def first_of_kind(self) -> str:
        """The name of the first argument whose kind the results have."""
        return self._kinds[self.adapter]

    @property
    def is_of_one_place(self) -> bool:
        """Whether its arrays are all in host memory, all on torch's stream, or all on its queue."""
        return len({(kind.on_host, kind.has_stream) for kind in self._kinds}) == 1

    def _add(self, name: str, x: OfKind, to: dict[str, Storage]) -> Adapter:
        if type(x) is Bundle:
            self.queue = self.queue if self._placed_by else x.queue
            kinds = [self._add(f"{name}.{field}", array, to) for field, array in x.arrays.items()]
            return kinds[0]
        adapter = adapter_of(x)
        to[name] = storage = (adapter.read if to is self._inputs else adapter.write)(x, name)
        self._arguments[name] = x
        self._kinds.setdefault(adapter, name)
        if adapter.on_host or adapter.has_stream:
            if not (self._as_data and to is self._inputs):
                adapter.refuse_gradient(x, name)
            refuse_foreign(x, name)
        if isinstance(storage, OnHost):
            return adapter
        if adapter.has_stream and self._may_stream:
            self._stream, storage.operand.is_on_stream = adapter.stream(x), True
        elif adapter.has_stream:
            submission.wait_for_queue(adapter.stream(x))
            self._borrows = True
        if not self._placed_by:
            self.queue, self._placed_by = storage.queue, name
        elif storage.queue != self.queue:
            raise LowpValueError(
                f"{name} and {self._placed_by} are on different queues; move one with "
                + _advice(name, f"{self._placed_by}.device")
            )
        return adapter

    def add(self, name: str, x: OfKind) -> None:
        """One more input, which has no say in where the call runs or in the kind of its result."""
        self._placed_by = self._placed_by or next(iter(self._inputs))
        self._add(name, x, self._inputs)
        self._wait_for_other_kinds()

    def storage(self, name: str) -> Storage:
        return self._inputs.get(name) or self._outputs[name]

    def replace(self, name: str, operand: Operand) -> None:
        """Give the planner `operand`, which is in device memory, for the input `name`."""
        self._inputs[name], self.operands[name] = OnDevice(operand, self.queue), operand

    def copy_if_output(self, *names: str) -> None:
        """For kernels that cannot work in place: copy each of these inputs that is `out` itself."""
        for name in names if "out" in self._outputs else ():
            if overlap.is_same(self._outputs["out"], self._inputs[name]):
                self.replace(name, OnDevice(self.operand(name), self.context.queue).dense().operand)

    def operand(self, name: str) -> Operand:
        """The input `name`, where a kernel can read it."""
        found = self.operands.get(name)
        if found is None:
            storage = self._inputs[name]
            if isinstance(storage, OnDevice):
                found = storage.operand
            elif found := storage.borrowed(self.context):
                self._borrows = True
            else:
                found = upload(self.context, storage.array)
            self.operands[name] = found
        return found

    def _writable(self, storage: Storage) -> Operand:
        if isinstance(storage, OnDevice):
            return storage.operand
        if operand := storage.borrowed(self.context):
            self._borrows = True
        else:
            if self._updated:
                operand = upload(self.context, storage.array)
            else:
                operand = new_operand(self.context, storage.shape, storage.dtype)
            self._staged.append((operand, storage))
        return operand

    def run(
        self, planner: Planner, *options: Hashable, numbers: Sequence[Any] = ()
    ) -> dict[str, OfKind]:
        """The plan's outputs by name. The plan is left in `plan`.

        Everything is checked before anything is written. Host arrays and tensors are the caller's
        again on return; other device arrays may still be worked on.
        """
        operands, results = self.operands, {}
        for name in self._inputs:
            self.operand(name)
        for name, storage in self._outputs.items():
            operands[name] = self._writable(storage)
        plan = self.plan = planned(self.context, planner, options, operands)
        for output in plan.outputs:
            if output.name in self._outputs:
                self._check(output)
                results[output.name] = self._arguments[output.name]
            else:
                results[output.name], storage = self._new(output)
                operands[output.name] = self._writable(storage)
        for name in self._outputs:
            adapter_of(self._arguments[name]).note_write(self._arguments[name])
        submit = functools.partial(plan.run, self.context, operands, numbers, self._borrows)
        if self._borrows:
            self.adapter.submit_and_wait(self.context, plan, submit)
        else:
            submit()
        for operand, host in self._staged:
            download(self.context, operand, host.array)
        return results

    def _check(self, output: Output) -> None:
        storage = self._outputs[output.name]
        if not storage.writable:
            raise LowpValueError(f"{output.name} is read-only; pass a writable array")
        overlap.check_distinct_elements(storage)
        for name, source in self._inputs.items():
            in_place = name in output.in_place
            if not (in_place and self._arguments[name] is self._arguments[output.name]):
                overlap.check_apart(storage, source, name, in_place)

    def _new(self, output: Output) -> tuple[OfKind, Storage]:
        if self.adapter.on_host:
            refuse_if_recording("a result on the host", "pass device arrays")
            return self.adapter.new_on_host(output.shape, output.dtype)
        first, context = self._arguments[self.first_of_kind], context_of(self.queue)
        result, storage = self.adapter.new_beside(first, context, output.shape, output.dtype)
        if self._stream:
            storage.operand.is_on_stream = adapter_of(result).has_stream
            self._borrows |= not storage.operand.is_on_stream
        return result, storage


def _advice(name: str, device: str) -> str:
    owner, _, field = name.partition(".")
    return f"{owner}.to({device})" if field else f"lp.asarray({name}, device={device})"


def _is_at(queue: dpctl.SyclQueue, device: DeviceLike) -> bool:
    """Whether `queue` is the queue that `device` names, or is on the device that it names."""
    wanted = queue_for(device)
    return bool(wanted == queue if names_queue(device) else wanted.sycl_device == queue.sycl_device)
