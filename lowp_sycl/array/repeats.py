"""Calls that are made again, on arrays that differ from earlier ones only in their addresses.

Checking a small call takes longer than its kernel. What a Call checks and decides depends on just
the facts that each adapter's `glance` gives. So a later call with the same facts skips the Call,
and submits its plan. Anything that a glance cannot settle is left to a Call.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from lowp_sycl.array.call import Bundle, Call
from lowp_sycl.array.kinds import BY_TYPE, Adapter, OfKind
from lowp_sycl.ops.plan import MAX_PLANS, Output, Plan, Planner
from lowp_sycl.runtime import accesses, loans
from lowp_sycl.runtime.context import context_of
from lowp_sycl.runtime.devices import DeviceLike
from lowp_sycl.runtime.launch import Place


class _Input(NamedTuple):
    """Of a call with `out`."""

    name: str
    #: They are apart unless the address of `out`, less the input's, is in this range.
    clashes: range
    #: Whether it may have the very address of `out`.
    may_be_out: bool


class _Repeat(NamedTuple):
    """What a Call has decided."""

    plan: Plan
    queue: Any
    #: That of the result, which is made beside the argument `first`.
    adapter: Adapter
    first: str
    output: Output
    inputs: list[_Input]

    def run(
        self,
        arrays: Mapping[str, OfKind],
        places: dict[str, Place],
        memories: list[Any],
        numbers: Sequence[Any],
    ) -> OfKind:
        """The result, or None if this call needs a Call after all."""
        plan, queue, adapter, first, output, inputs = self
        context = context_of(queue)
        if context.shared is not plan.context.shared or adapter.is_watched():
            return None
        if memories and loans.any_lent(memories):
            return None
        if (result := arrays.get("out")) is not None:
            for name, clashes, may_be_out in inputs:
                distance = sum(places["out"]) - sum(places[name])
                if distance in clashes and (distance or not may_be_out):
                    return None
            BY_TYPE[type(result)].note_write(result)
        else:
            made = adapter.new_placed(arrays[first], context, output.shape, output.dtype)
            result, places["out"], memory = made
            memories.append(memory)
        if adapter.on_host:
            submit = partial(plan.submit, context, places, numbers, (arrays, result), True)
            adapter.submit_and_wait(context, plan, submit)
        else:
            stream = adapter.stream(result)
            plan.submit(context_of(stream) if stream else context, places, numbers, memories)
        return result


#: By the planner, its options, and the facts about each argument.
known: dict[Hashable, _Repeat] = {}


def _repeat_of(
    call: Call,
    arrays: Mapping[str, OfKind],
    places: Mapping[str, Place],
    never_in_place: Sequence[str],
) -> _Repeat | None:
    """After its run. None unless its kernels worked on just these arrays, where they are."""
    operands, (output, *others) = call.operands, call.plan.outputs
    if others or not (call.plan.is_only_launches and call.is_of_one_place):
        return None
    if any(operands[name].address != sum(place) for name, place in places.items()):
        return None
    inputs, out = [], operands["out"]
    # The result is an Array, which is finished only after a wait.
    if call.adapter.has_stream and not out.is_on_stream:
        return None
    for name in arrays.keys() - {"out"} if "out" in arrays else ():
        x = operands[name]
        is_alike = (x.shape, x.strides, x.dtype.itemsize) == (
            (out.shape, out.strides, out.dtype.itemsize)
        )
        may_be_out = is_alike and name in output.in_place and name not in never_in_place
        clashes = range(x.extent.start - out.extent.stop + 1, x.extent.stop - out.extent.start)
        inputs.append(_Input(name, clashes, may_be_out))
    return _Repeat(call.plan, call.queue, call.adapter, call.first_of_kind, output, inputs)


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
    facts: list[Hashable] = [planner, options, device]
    arrays, places, memories, key = {}, {}, [], None
    for name, x in inputs.items():
        if type(x) is Bundle:
            facts.append(x.queue)
            for field, array in x.arrays.items():
                arrays[f"{name}.{field}"] = array
        else:
            arrays[name] = x
    if out is not None:
        arrays["out"] = out
    if not accesses.open_logs and (device is None or type(device) is str):
        for name, x in arrays.items():
            if (glance := BY_TYPE[type(x)].glance(x)) is None:
                break
            own, places[name], memory = glance
            facts += name, own
            if memory is not None:
                memories.append(memory)
        else:
            repeat = known.get(key := tuple(facts))
            if repeat and (result := repeat.run(arrays, places, memories, numbers)) is not None:
                return result
    call = Call(device, inputs, out)
    call.copy_if_output(*never_in_place)
    result = call.run(planner, *options, numbers=numbers)["out"]
    if key and (repeat := _repeat_of(call, arrays, places, never_in_place)):
        if len(known) >= MAX_PLANS:
            known.clear()
        known[key] = repeat
    return result
