"""Launches kernels of tests/cpp in a new process, whose GPU is the emulator."""

import ctypes
import os
import pickle
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np

NOT_BUILT, FAULTED = "not built", "faulted"


class Launch(NamedTuple):
    """The kernel takes the buffers, of which it writes the last, and then one integer."""

    module: str
    buffers: list
    argument: int = 0
    groups: int = 2
    group_size: int = 64


class Outcome(NamedTuple):
    #: The last buffer, or NOT_BUILT, or FAULTED.
    result: object
    #: What the rig wrote to standard error.
    said: str


def outcomes(folder, launches, *flags, **environment):
    """The Outcome for each key of `launches`, under these flags of emulate.py."""
    emulate = Path(__file__).resolve().parents[2] / "tools/emulate.py"
    done = subprocess.run(
        [sys.executable, emulate, *map(str, flags), "--", sys.executable, __file__, folder],
        input=pickle.dumps([tuple(launch) for launch in launches.values()]),
        env={**os.environ, **environment},
        capture_output=True,
        timeout=300,
        check=False,
    )
    assert done.returncode == 0, done.stderr.decode()
    said = done.stderr.decode().split("\0")[1:]
    return dict(zip(launches, map(Outcome, pickle.loads(done.stdout), said), strict=True))


def result_of(folder, launch):
    # lowp_sycl lets dpctl find its libraries.
    import lowp_sycl  # noqa: F401, I001
    import dpctl.memory
    import dpctl.program

    os.write(2, b"\0")
    queue, name = dpctl.SyclQueue("opencl:gpu"), f"{launch.module}_gpu"
    try:
        spirv = Path(folder, f"{name}.spv").read_bytes()
        program = dpctl.program.create_program_from_spirv(queue, spirv)
    except dpctl.program.SyclProgramCompilationError:
        return NOT_BUILT
    values = []
    for buffer in launch.buffers:
        memory = dpctl.memory.MemoryUSMDevice(buffer.nbytes, queue=queue)
        memory.copy_from_host(buffer.ravel().view(np.uint8))
        values += memory, ctypes.c_int64(0)
    kernel = program.get_sycl_kernel(f"__sycl_kernel_{name}")
    ranges = [launch.groups * launch.group_size], [launch.group_size]
    try:
        queue.submit(kernel, [*values, ctypes.c_int32(launch.argument)], *ranges)
    except dpctl.SyclKernelSubmitError:
        return FAULTED
    return memory.copy_to_host().view(buffer.dtype).reshape(buffer.shape)


if __name__ == "__main__":
    results = [result_of(sys.argv[1], Launch(*each)) for each in pickle.load(sys.stdin.buffer)]
    pickle.dump(results, sys.stdout.buffer)
