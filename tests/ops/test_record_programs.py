"""Any program in a block replays to the bits of its plain calls, or is refused."""

from concurrent.futures import ThreadPoolExecutor

import dpnp
import numpy as np
from hypothesis import example, given, settings
from hypothesis import strategies as st
from row_checks import normal

import lowp_sycl as lp

SHAPE, REGISTERS = (32, 32), 3
FUSED = lp.fuse(lambda a, b: lp.tanh(a) * b)
NOISY = {"rounding": "stochastic"}


def assign(a, b, _):
    a[1:] = b[:-1].copy()
    return a


def add_in_dpnp(a, b, _):
    view = a.to_dpnp()
    view += b.to_dpnp()
    return a


def copy_in_dpctl(a, b, _):
    source, queue = b.copy(), a.device.sycl_queue
    queue.wait()
    queue.memcpy(*(x.bits.get_array().usm_data for x in (a, source)), a.nbytes)
    return a


#: Each takes two arrays and a seed on the device, and gives an array.
RECORDABLE = {
    "silu": lambda a, b, _: lp.silu(a),
    "add in place": lambda a, b, _: lp.add(a, b, out=a),
    "transpose": lambda a, b, _: a.T.copy(),
    "fused": lambda a, b, _: FUSED(a, b),
    "linear": lambda a, b, _: lp.linear(lp.softmax(a), b),
    "get_rows": lambda a, b, _: lp.get_rows(a, lp.argmax(b)),
    "set_rows": lambda a, b, _: (lp.set_rows(a, lp.argmax(b[0])[None], lp.neg(b[:1])), a)[1],
    "on dpnp's arrays": lambda a, b, _: lp.asarray(lp.sub(a.to_dpnp(), b.to_dpnp())),
    "noise": lambda a, b, seed: a.astype("bfloat16", **NOISY, seed=lp.next_seed(seed)).astype("f4"),
    "quantize": lambda a, b, seed: lp.dequantize(lp.quantize(a, "int4:32", **NOISY, seed=seed)),
}
OTHERS = {
    "assign": assign,
    "add in dpnp": add_in_dpnp,
    "copy in dpctl": copy_in_dpctl,
    "sort in dpnp": lambda a, b, _: lp.asarray(dpnp.sort(a.to_dpnp())),
    "join in dpnp": lambda a, b, _: lp.asarray(dpnp.vstack([a.to_dpnp()[1:], b.to_dpnp()[:1]])),
    "reduce": lambda a, b, _: a - b.max(),
    "reshape": lambda a, b, _: a.T.reshape(-1).reshape(SHAPE),
    "through NumPy": lambda a, b, _: lp.asarray(np.sin(np.asarray(a))),
    "through a number": lambda a, b, _: a * float(b[0, 0]),
    "in torch": lambda a, b, _: (lp.to_torch(a).mul_(0.5), a)[1],
    "wait": lambda a, b, _: (lp.synchronize(), a)[1],
}
STEPS = RECORDABLE | OTHERS


def steps_of(names, threads):
    """An op, the registers that it reads, the one that it sets, and which thread runs it."""
    registers = [st.integers(0, REGISTERS - 1)] * 3
    return st.tuples(st.sampled_from(list(names)), *registers, st.sampled_from(threads))


@st.composite
def programs(draw):
    """Most have few steps that could be refused, or one would hide the next."""
    program = draw(st.lists(steps_of(RECORDABLE, ["own", "own", "unrelated"]), max_size=6))
    for step in draw(st.lists(steps_of(STEPS, ["own", "worker"]), max_size=2)):
        program.insert(draw(st.integers(0, len(program))), step)
    return program


def new_state(k):
    return [lp.asarray(normal(SHAPE, "f4", seed=k + n)) for n in range(REGISTERS)], lp.full(
        1, k, "int64"
    )


def run(program, state, unrelated, pool):
    registers, seed = list(state[0]), state[1]
    # This makes each input one of the block's arrays.
    results = [lp.neg(x) for x in registers]
    for name, a, b, target, thread in program:
        if thread == "unrelated":
            pool.submit(STEPS[name], unrelated[0][a], unrelated[0][b], unrelated[1]).result()
            continue
        arguments = STEPS[name], registers[a], registers[b], seed
        done = (
            pool.submit(*arguments).result() if thread == "worker" else arguments[0](*arguments[1:])
        )
        registers[target] = done
        results.append(done)
    return [*results, *state[0], seed]


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(programs())
@example([("silu", 0, 0, 1, "worker")])
@example([("add in dpnp", 0, 1, 0, "worker"), ("silu", 0, 0, 1, "own")])
def test_a_program_replays_to_the_plain_calls_bits_or_is_refused(program):
    state, unrelated = new_state(0), new_state(50)
    with ThreadPoolExecutor(1) as pool:
        try:
            with lp.record() as step:
                replayed = run(program, state, unrelated, pool)
        except lp.LowpValueError as error:
            assert "cannot be recorded" in str(error)
            assert any(name in OTHERS or thread == "worker" for name, *_, thread in program)
            return
        for k in 10, 20:
            fresh = new_state(k)
            for old, new in zip([*state[0], state[1]], [*fresh[0], fresh[1]], strict=True):
                old[...] = new
            step()
            for actual, expected in zip(
                replayed, run(program, fresh, unrelated, pool), strict=True
            ):
                assert lp.asnumpy(actual).tobytes() == lp.asnumpy(expected).tobytes()
