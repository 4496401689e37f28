"""A call with one result, which skips its Call when the same call has been made before.

A Call's decisions follow from the kinds, types, shapes and strides of its arrays. So what it has
accepted once is kept beside its plan, under those facts. Only memory and overlap are looked at
again, and anything unusual goes to a Call, which alone checks arguments and raises errors.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from lowp_sycl.array.call import Bundle, Call
from lowp_sycl.array.kinds import BY_TYPE, ArrayLike, adapter_of
from lowp_sycl.array.overlap import are_apart
from lowp_sycl.ops.plan import Places, Plan, Planner, remember
from lowp_sycl.runtime.context import context_of
from lowp_sycl.runtime.devices import DeviceLike


class _Accepted(NamedTuple):
    plan: Plan
    #: Of a new result: its bytes, its sort of USM memory, and what makes an array of that.
    nbytes: int
    usm_type: str
    make: Callable[[Any], ArrayLike]


def result_of(
    device: DeviceLike,
    inputs: Mapping[str, ArrayLike],
    out: ArrayLike,
    planner: Planner,
    options: tuple[Hashable, ...],
    numbers: Sequence[Any] = (),
    never_in_place: Sequence[str] = (),
) -> ArrayLike:
    """The planner's output "out". An input that is `never_in_place` is copied if it is `out`."""
    places: Places = {}
    facts: list[Any] = [planner, options]
    queue = _locate(inputs, out, places, facts) if device is None else None
    if queue is not None:
        context, key = context_of(queue), tuple(facts)
        if accepted := context.shared.plans.get(key):
            plan, nbytes, usm_type, make = accepted
            if out is None:
                memory = context.allocate(nbytes, usm_type)
                places["out"], out = (memory, 0), make(memory)
            plan.submit(context, places, numbers)
            return out
    call = Call(device, inputs, out)
    call.copy_if_output(*never_in_place)
    result = call.run(planner, *options, numbers=numbers)["out"]
    if queue is not None and all(call.operands[n].memory is at[0] for n, at in places.items()):
        ((_, shape, dtype, _),) = call.plan.outputs
        nbytes, make = math.prod(shape) * dtype.itemsize, adapter_of(result).maker(shape, dtype)
        remember(context, key, _Accepted(call.plan, nbytes, call.usm_type, make))
    return result


def _locate(
    inputs: Mapping[str, ArrayLike], out: ArrayLike, places: Places, facts: list[Any]
) -> Any:
    """Fills `places` and `facts`, and returns the queue that all the arrays are on. None if there
    is none, if an adapter cannot locate its array, or if `out` may overlap another array."""
    queue = written = None
    arrays = [*inputs.items()] if out is None else [("out", out), *inputs.items()]
    for name, x in arrays:
        if type(x) is Bundle:
            arrays += [(f"{name}.{field}", array) for field, array in x.arrays.items()]
            continue
        located = BY_TYPE[type(x)].locate(x, x is out)
        if located is None:
            return None
        own_queue, memory, offset, own_facts = located
        if queue is None:
            queue, written = own_queue, memory
        if own_queue is not queue and own_queue != queue:
            return None
        if not (out is None or x is out or are_apart(written, memory)):
            return None
        places[name] = memory, offset
        facts += name, type(x), own_facts, x is out
    return queue
