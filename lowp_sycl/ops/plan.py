"""A call is planned once, and the plan is run many times.

A planner is a function `planner(plan, *options)`. It asks the plan for the call's operands by name,
checks them, and lists launches. It sees their types, shapes and strides, but each one's memory is a
Slot. Running the plan only puts real memory, and the call's numbers, into the launches.
"""

from __future__ import annotations

import functools
import math
from collections import deque
from collections.abc import Callable, Collection, Hashable, Sequence
from ctypes import c_int64, c_void_p
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from lowp_sycl._constants import CONSTANTS
from lowp_sycl.dtypes.formats import UINT32, DType
from lowp_sycl.errors import LowpError, LowpMemoryError, LowpTypeError, LowpValueError
from lowp_sycl.ops.operand import Operand, Shape, ceil_div, dense_strides, new_operand, upload
from lowp_sycl.runtime import accesses, interop, loans, submission
from lowp_sycl.runtime.context import Context
from lowp_sycl.runtime.launch import Argument, Buffer, Launch, Place
from lowp_sycl.runtime.launch import Number as Number
from lowp_sycl.runtime.modules import Kernel

#: Some of a kernel's arguments, by the names of its parameters.
Arguments = dict[str, Any]

MAX_PLANS = 2048
#: The operand with the words in which a run's kernels report, and what each holds until one does.
REPORTS, NOTHING_FOUND = "reports", (1 << 32) - 1

#: The operands of one call, by name.
Operands = dict[str, Operand]
Planner = Callable[..., Any]


class Slot(NamedTuple):
    """Stands for the memory of the operand `name`, whose address modulo 4 is `misalignment`."""

    name: str
    misalignment: int = 0
    #: Whether the memory is NumPy's or PyTorch's.
    is_borrowed: bool = False


class Output(NamedTuple):
    name: str
    shape: Shape
    dtype: DType
    #: The inputs that it may be exactly. It overlaps no other.
    in_place: Collection[str]


class _HostStep(NamedTuple):
    function: Callable[..., None]
    operands: tuple[Operand, ...]


#: Launches that are submitted together, and the work of dpnp's between them.
_Steps = list[list[Launch] | _HostStep]


class Plan:
    def __init__(self, context: Context, operands: Operands) -> None:
        #: Where it was planned. It runs on any queue that has the same `context.shared`.
        self.context = context
        self.is_cpu = context.launch_shape == "cpu"
        self.outputs: list[Output] = []
        #: The operands that a run may change.
        self.written = {"out"}
        #: What the planner returned.
        self.value: Any = None
        self._given = {
            name: Operand(Slot(name, *_memory_facts(x)), 0, x.shape, x.strides, x.dtype)
            for name, x in operands.items()
        }
        self._temporary_bytes: dict[str, int] = {}
        self._errors: list[LowpError] = []
        self._anchor = interop.address_of(context.shared.anchor)
        #: The memory of the constants that the launches point to.
        self._tables: list[Any] = []
        self._steps: _Steps = []
        #: The steps, unless a run is filling them in. Another run then takes a copy.
        self._idle = deque([self._steps], maxlen=1)
        #: Of all the memory that a run works on.
        self.nbytes = sum(map(_distinct_bytes, operands.values()))

    def input(self, name: str) -> Operand:
        return self._given[name]

    def optional(self, name: str) -> Operand | None:
        return self._given.get(name)

    def fields(self, name: str) -> Operands:
        """The operands called `name`.FIELD, by field."""
        named = ((key.partition("."), x) for key, x in self._given.items())
        return {field: x for (owner, _, field), x in named if owner == name and field}

    def output(
        self, name: str, shape: Shape, dtype: DType, in_place: Collection[str] = ()
    ) -> Operand:
        """The operand `name`, checked against this shape and type. If the call has none, a new
        dense one is made for each run."""
        self.outputs.append(Output(name, shape, dtype, in_place))
        self.written.add(name)
        given = self._given.get(name)
        if given is None:
            nbytes = math.prod(shape) * dtype.itemsize
            # Planning the parts of a result that can never exist could take hours.
            if nbytes > self.context.caps.global_memory_bytes:
                raise LowpMemoryError(f"no room for a {dtype} result of shape {shape}")
            self.nbytes += nbytes
            return Operand(Slot(name), 0, shape, dense_strides(shape), dtype)
        if given.dtype is not dtype:
            raise LowpTypeError(f"{name} has dtype {given.dtype}, but the result is {dtype}")
        if given.shape != shape:
            raise LowpValueError(f"{name} has shape {given.shape}, but the result has {shape}")
        return given

    def temporary(self, shape: Shape, dtype: DType, name: str = "") -> Operand:
        """Dense memory that only this run's launches use. Those of one `name` share it."""
        name = f"temporary {name or len(self._temporary_bytes)}"
        had = self._temporary_bytes.get(name, 0)
        self._temporary_bytes[name] = max(had, math.prod(shape) * dtype.itemsize)
        self.nbytes += self._temporary_bytes[name] - had
        return Operand(Slot(name), 0, shape, dense_strides(shape), dtype)

    def table(self, host: npt.NDArray[Any]) -> Operand:
        """A constant array, which stays on the device for as long as the plan does."""
        return upload(self.context, host)

    def report_word(self, error: LowpError) -> Operand:
        """A word of REPORTS, which a kernel lowers if it finds a fault. After a plain call, the
        caller looks at it. In a recording, `error` is raised at the next wait."""
        self._errors.append(error)
        return Operand(Slot(REPORTS), 4 * (len(self._errors) - 1), (), (), UINT32)

    @staticmethod
    def is_word_aligned(x: Operand) -> bool:
        return bool((x.memory.misalignment + x.offset) % 4 == 0)

    def _kernel_name(self, stem: str) -> str:
        return stem if stem.endswith("_gpu") else f"{stem}_{self.context.launch_shape}"

    def group_for(self, stem: str) -> int:
        """The work-group size that `launch` gives this kernel by default: a power of two."""
        return self.context.group_for(self._kernel_name(stem))

    def team_group(self, stem: str) -> int:
        """The work-group size for a kernel whose items form teams."""
        return min(self.group_for(stem), CONSTANTS["MaxTeamGroup"])

    def launch(self, stem: str, items: int, /, group: int | None = None, **arguments: Any) -> None:
        """Add the kernel `stem`_cpu or `stem`_gpu. `items` is rounded up to whole work-groups, so
        the kernel checks its bounds. `arguments` have the names of the kernel's parameters, and
        that for a buffer is an Operand. A number in its place is passed as the buffer's offset."""
        kernel, group = self.context.kernel(self._kernel_name(stem)), group or self.group_for(stem)
        if wrong := arguments.keys() ^ kernel.converters.keys():
            raise TypeError(f"{stem} lacks, or does not take, the arguments {sorted(wrong)}")
        converted: list[Argument] = []
        for name, kind in kernel.converters.items():
            x = arguments[name]
            if kind is not None:
                converted.append((kind, x))
            elif not isinstance(x, Operand):
                converted += (c_void_p, self._anchor), (c_int64, x)
            elif isinstance(x.memory, Slot):
                converted += (c_void_p, Buffer(x.memory.name, x.offset)), (c_int64, 0)
            else:
                self._tables.append(x.memory)
                converted += zip((c_void_p, c_int64), x.place, strict=True)
        self._add(Launch(kernel, ceil_div(items, group) * group, group, converted))

    def launch_with_pointers(
        self, kernel: Kernel, items: int, group: int, arguments: Sequence[str | tuple[Any, Number]]
    ) -> None:
        """Add a user's kernel. An argument is an operand's name, or a C type and a number."""

        def converted(x: str | tuple[Any, Number]) -> Argument:
            if not isinstance(x, str):
                return x
            # An empty array's address may lie outside its allocation, which a driver refuses.
            return c_void_p, Buffer(x, None) if self._given[x].size else self._anchor

        self._add(Launch(kernel, items, group, [*map(converted, arguments)]))

    def _add(self, launch: Launch) -> None:
        if self._steps and isinstance(self._steps[-1], list):
            self._steps[-1].append(launch)
        else:
            self._steps.append([launch])

    def call(self, function: Callable[..., None], *operands: Operand) -> None:
        """Add function(context, *operands), which puts dpnp's work on the queue. A launch must
        follow it."""
        self._steps.append(_HostStep(function, operands))

    @property
    def is_only_launches(self) -> bool:
        """Whether `submit` can run it, with no help from `run`."""
        return not self._errors and all(isinstance(step, list) for step in self._steps)

    @functools.cached_property
    def _scratch_layout(self) -> tuple[dict[str, int], int]:
        """Where each temporary starts in one block, and the block's size."""
        starts, end = {}, 0
        for name, nbytes in self._temporary_bytes.items():
            starts[name], end = end, end + ceil_div(max(nbytes, 1), 64) * 64
        return starts, end

    def run(
        self,
        context: Context,
        operands: Operands,
        numbers: Sequence[Any] = (),
        waits: bool = False,
    ) -> None:
        """Submit the launches, and with `waits` wait for them. `operands` gains the outputs that
        it lacks, and REPORTS if there are any."""
        for name, shape, dtype, _ in self.outputs:
            if name not in operands:
                operands[name] = new_operand(context, shape, dtype)
        memories = [x.memory for x in operands.values()]
        if context.reach_bytes:
            for memory in memories:
                context.check_reach(memory)
        recording = None
        if accesses.open_logs:
            if recording := submission.recorder.get():
                recording.join(context, memories)
            # Host memory has an owner, and is never part of a recording.
            own = [(name, x) for name, x in operands.items() if x.owner is None]
            accesses.note(x.access(name in self.written) for name, x in own)
        if self._errors and recording:
            operands[REPORTS] = recording.reports.words(self._errors)
        elif self._errors:
            operands[REPORTS] = upload(
                context, np.full(len(self._errors), NOTHING_FOUND, np.uint32)
            )
        waits = waits or loans.any_lent(memories)
        keep = [x for x in operands.values() if waits or not x.is_on_stream]
        places = {name: x.place for name, x in operands.items()}
        self.submit(context, places, numbers, keep, waits, operands, recording)

    def submit(
        self,
        context: Context,
        places: dict[str, Place],
        numbers: Sequence[Any],
        keep: object,
        waits: bool = False,
        operands: Operands | None = None,
        recording: Any = None,
    ) -> None:
        """`places` has every operand but the temporaries, and `keep` holds their memory."""
        starts, scratch_bytes = self._scratch_layout
        scratch, block = recording.scratch if recording else context.scratch, None
        if starts:
            block = scratch.take(scratch_bytes, context.allocate)
            address = interop.address_of(block)
            for name, start in starts.items():
                places[name] = address, start
        keep = keep, block, self
        try:
            steps = self._copied_steps() if recording else self._idle.pop()
        except IndexError:
            steps = self._copied_steps()
        for step in steps:
            if isinstance(step, list):
                for launch in step:
                    launch.fill(places, numbers)
                context.submit(step, keep, self.nbytes if step is steps[-1] else 0, waits)
                if recording:
                    recording.add(step, keep)
            else:
                filled = (_placed(x, operands or {}, block, places) for x in step.operands)
                work = functools.partial(step.function, context, *filled)
                work()
                if recording:
                    recording.add(work, keep)
        if not recording:
            self._idle.append(steps)
        if starts:
            scratch.give_back(block)
        if waits and steps:
            context.settle()

    def _copied_steps(self) -> _Steps:
        return [[x.copy() for x in s] if isinstance(s, list) else s for s in self._steps]


def _memory_facts(x: Operand) -> tuple[int, bool]:
    return x.address % 4, x.owner is not None


def _distinct_bytes(x: Operand) -> int:
    sizes = (size for size, stride in zip(x.shape, x.strides, strict=True) if stride)
    return math.prod(sizes) * x.dtype.itemsize


def planned(
    context: Context, planner: Planner, options: tuple[Hashable, ...], operands: Operands
) -> Plan:
    """The plan of this call, from the cache if it is there."""
    layouts = [(k, x.dtype, x.shape, x.strides, _memory_facts(x)) for k, x in operands.items()]
    key = planner, options, *layouts
    plan: Plan | None = context.shared.plans.get(key)
    if plan is None:
        plan = Plan(context, operands)
        # A planner may fill a table.
        with submission.unrecorded():
            plan.value = planner(plan, *options)
        if len(context.shared.plans) >= MAX_PLANS:
            context.shared.plans.clear()
        context.shared.plans[key] = plan
    return plan


def run(
    context: Context,
    planner: Planner,
    *options: Hashable,
    numbers: Sequence[Any] = (),
    **operands: Operand,
) -> tuple[Any, Operands]:
    """Plan and submit a call on Operands. Returns the planner's value, and the run's operands."""
    plan = planned(context, planner, options, operands)
    plan.run(context, operands, numbers)
    return plan.value, operands


def _placed(x: Operand, operands: Operands, block: Any, places: dict[str, Place]) -> Operand:
    """A planner's operand in a run's memory. `block` holds the temporaries."""
    name = x.memory.name
    memory = operands[name].memory if name in operands else block
    return Operand(memory, places[name][1] + x.offset, x.shape, x.strides, x.dtype)
