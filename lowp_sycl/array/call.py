"""Call: from users' arrays of any kind to a planned call on Operands, and back."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import dpctl

from lowp_sycl.array import overlap
from lowp_sycl.array.kinds import NUMPY, Adapter, OfKind, adapter_of, refuse_foreign
from lowp_sycl.array.storage import OnDevice, OnHost, Storage
from lowp_sycl.errors import LowpValueError
from lowp_sycl.ops.operand import Operand, download, new_operand, refuse_if_recording, upload
from lowp_sycl.ops.plan import Operands, Output, Planner, planned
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
    """

    __slots__ = (
        *("_arguments", "_borrows", "_inputs", "_outputs", "_placed_by", "_queue", "_staged"),
        *("_as_data", "_first_of_kind", "_updated", "adapter", "context", "operands", "plan"),
    )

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
        self._first_of_kind: dict[Adapter, OfKind] = {}
        self._inputs: dict[str, Storage] = {}
        self._outputs: dict[str, Storage] = {}
        self._staged: list[tuple[Operand, OnHost]] = []
        self._borrows, self._placed_by, self._queue = False, "", None
        self._as_data, self._updated = as_data, updated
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
            self._queue = queue_for(self._queue if device is None else device)
        elif device is not None and not _is_at(self._queue, device):
            raise LowpValueError(
                f"device= is for host input, and {self._placed_by} is on another queue; move it "
                f"with {_advice(self._placed_by, 'device')}"
            )
        self.context = context_of(self._queue)

    def _add(self, name: str, x: OfKind, to: dict[str, Storage]) -> Adapter:
        if type(x) is Bundle:
            self._queue = self._queue if self._placed_by else x.queue
            kinds = [self._add(f"{name}.{field}", array, to) for field, array in x.arrays.items()]
            return kinds[0]
        adapter = adapter_of(x)
        to[name] = storage = (adapter.read if to is self._inputs else adapter.write)(x, name)
        self._arguments[name] = x
        self._first_of_kind.setdefault(adapter, x)
        if adapter.on_host or adapter.needs_wait:
            if not (self._as_data and to is self._inputs):
                adapter.refuse_gradient(x, name)
            refuse_foreign(x, name)
        if isinstance(storage, OnHost):
            return adapter
        self._borrows |= adapter.needs_wait
        if not self._placed_by:
            self._queue, self._placed_by = storage.queue, name
        elif storage.queue != self._queue:
            raise LowpValueError(
                f"{name} and {self._placed_by} are on different queues; move one with "
                + _advice(name, f"{self._placed_by}.device")
            )
        return adapter

    def add(self, name: str, x: OfKind) -> None:
        """One more input, which has no say in where the call runs or in the kind of its result."""
        self._placed_by = self._placed_by or next(iter(self._inputs))
        self._add(name, x, self._inputs)

    def storage(self, name: str) -> Storage:
        return self._inputs.get(name) or self._outputs[name]

    def replace(self, name: str, operand: Operand) -> None:
        """Give the planner `operand`, which is in device memory, for the input `name`."""
        self._inputs[name], self.operands[name] = OnDevice(operand, self._queue), operand

    def copy_if_output(self, *names: str) -> None:
        """For kernels that cannot work in place: copy each of these inputs that is `out` itself."""
        for name in names if "out" in self._outputs else ():
            if overlap.is_same(self._outputs["out"], self._inputs[name]):
                self.replace(name, OnDevice(self.operand(name), self._queue).dense().operand)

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
        try:
            plan.run(self.context, operands, numbers)
        finally:
            if self._borrows:
                self.context.wait()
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
        first = self._first_of_kind[self.adapter]
        return self.adapter.new_beside(first, self.context, output.shape, output.dtype)


def result_of(
    device: DeviceLike,
    inputs: Mapping[str, OfKind],
    out: OfKind,
    planner: Planner,
    options: tuple[Hashable, ...],
    numbers: Sequence[Any] = (),
    never_in_place: Sequence[str] = (),
) -> OfKind:
    """The planner's output "out". An input that is `never_in_place` is copied if it is `out`."""
    call = Call(device, inputs, out)
    call.copy_if_output(*never_in_place)
    return call.run(planner, *options, numbers=numbers)["out"]


def _advice(name: str, device: str) -> str:
    owner, _, field = name.partition(".")
    return f"{owner}.to({device})" if field else f"lp.asarray({name}, device={device})"


def _is_at(queue: dpctl.SyclQueue, device: DeviceLike) -> bool:
    """Whether `queue` is the queue that `device` names, or is on the device that it names."""
    wanted = queue_for(device)
    return bool(wanted == queue if names_queue(device) else wanted.sycl_device == queue.sycl_device)
