"""Seeds of stochastic rounding: numbers, or arrays on a device."""

from __future__ import annotations

import operator
from typing import Any

from lowp_sycl._torch import uncompiled
from lowp_sycl.array.call import Call
from lowp_sycl.array.kinds import AnyArray, OfKind, adapter_of, storage_of
from lowp_sycl.array.traced import Traced
from lowp_sycl.errors import LowpTypeError, LowpValueError
from lowp_sycl.ops import rules
from lowp_sycl.ops.operand import refuse_if_recording
from lowp_sycl.ops.plan import Plan


def checked(rounding: str, seed: Any) -> tuple[int, OfKind]:
    """The seed's number and None, or else 0 and its array on a device or in a fused function."""
    if rounding != "stochastic":
        if seed is not None:
            raise LowpValueError('seed is for rounding="stochastic" only; pass both or neither')
        return 0, None
    if seed is None:
        raise LowpValueError('rounding="stochastic" needs a seed, an integer in [0, 2**64)')
    if isinstance(seed, Traced):
        return 0, seed
    if type(seed) is not int and (getattr(seed, "ndim", 0) > 0 or not adapter_of(seed).on_host):
        storage = storage_of(seed, "seed")
        rules.check_seed_array(storage.dtype, storage.shape)
        if storage.queue is not None:
            return 0, seed
        seed = storage.to_numpy().item() % (1 << 64)
    try:
        seed = operator.index(seed)
    except TypeError:
        raise LowpTypeError(f"seed must be an integer, not {type(seed).__name__}") from None
    if not 0 <= seed < 1 << 64:
        raise LowpValueError("seed must be in [0, 2**64); pass seed % 2**64")
    refuse_if_recording(
        "a seed on the host, which would give every replay the same noise,",
        f'pass a seed on the device: make seed = lp.full(1, {seed}, "uint64") before the block, '
        "and pass seed=lp.next_seed(seed)",
    )
    return int(seed), None


def _plan_next(plan: Plan) -> None:
    given = plan.input("seed")
    rules.check_seed_array(given.dtype, given.shape)
    seed = plan.output("seed", given.shape, given.dtype)
    plan.launch("next_seed", 1, seed=seed, bytes=seed.dtype.itemsize)


@uncompiled
def next_seed(seed: AnyArray) -> OfKind:
    """Adds 1 to `seed`, an integer array of one element, in place, and returns it.

    It wraps around at the end of its type. It can be recorded, so that each replay has fresh noise.
    """
    return Call(None, {}, seed, updated="seed").run(_plan_next)["seed"]
