"""A call is planned once, and the plan is run many times.

A planner is a function `planner(plan, *options)`. It asks the plan for the call's operands by name,
checks them, and lists launches. It sees their types, shapes and strides, but each one's memory is a
Slot. Running the plan only puts real memory, and the call's numbers, into the launches.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Hashable, Sequence
from ctypes import c_float, c_int32, c_int64
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from lowp_sycl._constants import CONSTANTS
from lowp_sycl.dtypes.formats import UINT32, DType
from lowp_sycl.errors import LowpError, LowpMemoryError, LowpTypeError, LowpValueError
from lowp_sycl.ops.operand import Operand, Shape, ceil_div, dense_strides, new_operand, upload
from lowp_sycl.ops.replay import Filled
from lowp_sycl.runtime import accesses, interop, loans, submission
from lowp_sycl.runtime.context import Context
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


class Number(NamedTuple):
    """Stands for one of a call's numbers, such as a slope or a seed, which may change freely."""

    place: int


class Output(NamedTuple):
    name: str
    shape: Shape
    dtype: DType
    #: The inputs that it may be exactly. It overlaps no other.
    in_place: Collection[str]


class _Launch(NamedTuple):
    kernel: Kernel
    #: The arguments as dpctl takes them, with gaps for the next two fields.
    values: list[Any]
    #: (place in `values`, the operand's name, bytes to skip).
    buffers: list[tuple[int, str, int]]
    #: (place in `values`, place in the call's numbers, ctypes type).
    numbers: list[tuple[int, int, Any]]
    items: int
    group: int

    def filled(self, places: dict[str, tuple[Any, int]], numbers: Sequence[Any]) -> Filled:
        """`places` has each operand's allocation, and its offset in bytes."""
        values = self.values.copy()
        for gap, name, skip in self.buffers:
            values[gap], offset = places[name]
            if offset:
                values[gap + 1] = c_int64(offset + skip)
        for gap, index, convert in self.numbers:
            values[gap] = convert(numbers[index])
        return Filled(self.kernel, values, self.items, self.group)


class _PointerLaunch(_Launch):
    """Of a kernel that takes plain pointers, with no offsets."""

    def filled(self, places: dict[str, tuple[Any, int]], numbers: Sequence[Any]) -> Filled:
        moved = {name: (interop.memory_at(*place), 0) for name, place in places.items()}
        return super().filled(moved, numbers)


class _HostStep(NamedTuple):
    function: Callable[..., None]
    operands: tuple[Operand, ...]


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
            name: Operand(Slot(name, x.address % 4), 0, x.shape, x.strides, x.dtype)
            for name, x in operands.items()
        }
        self._temporary_bytes: dict[str, int] = {}
        self._errors: list[LowpError] = []
        self._launches: list[_Launch | _HostStep] = []
        self._nbytes = sum(map(_distinct_bytes, operands.values()))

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
            self._nbytes += nbytes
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
        self._nbytes += self._temporary_bytes[name] - had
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
        launch = _Launch(kernel, [], [], [], ceil_div(items, group) * group, group)
        for name, convert in kernel.converters.items():
            argument = arguments[name]
            if convert is None and not isinstance(argument, Operand):
                launch.values.append(self.context.shared.anchor)
                convert = c_int64
            if convert is None:
                if isinstance(argument.memory, Slot):
                    place = len(launch.values), argument.memory.name, argument.offset
                    launch.buffers.append(place)
                launch.values.extend((argument.memory, c_int64(argument.offset)))
            elif isinstance(argument, Number):
                launch.numbers.append((len(launch.values), argument.place, convert))
                launch.values.append(None)
            else:
                value = convert(argument)
                # dpctl recognises an integer sooner than a float.
                launch.values.append(c_int32.from_buffer(value) if convert is c_float else value)
        self._launches.append(launch)

    def launch_with_pointers(
        self, kernel: Kernel, items: int, group: int, arguments: Sequence[str | tuple[Number, Any]]
    ) -> None:
        """Add a user's kernel. An argument is an operand's name, or a number and its C type."""
        launch = _PointerLaunch(kernel, [None] * len(arguments), [], [], items, group)
        for gap, argument in enumerate(arguments):
            if isinstance(argument, str):
                launch.buffers.append((gap, argument, 0))
            else:
                launch.numbers.append((gap, argument[0].place, argument[1]))
        self._launches.append(launch)

    def call(self, function: Callable[..., None], *operands: Operand) -> None:
        """Add function(context, *operands), which puts dpnp's work on the queue. A launch must
        follow it."""
        self._launches.append(_HostStep(function, operands))

    @functools.cached_property
    def _scratch_layout(self) -> tuple[dict[str, int], int]:
        """Where each temporary starts in one block, and the block's size."""
        starts, end = {}, 0
        for name, nbytes in self._temporary_bytes.items():
            starts[name], end = end, end + ceil_div(max(nbytes, 1), 64) * 64
        return starts, end

    def run(self, context: Context, operands: Operands, numbers: Sequence[Any] = ()) -> None:
        """Submit the launches, without waiting. `operands` gains the outputs that it lacks, and
        REPORTS if there are any."""
        for name, shape, dtype, _ in self.outputs:
            if name not in operands:
                operands[name] = new_operand(context, shape, dtype)
        memories = [x.memory for x in operands.values()]
        if context.reach_bytes:
            for memory in memories:
                context.check_reach(memory)
        recording, scratch = None, context.scratch
        if accesses.open_logs:
            if recording := submission.recorder.get():
                scratch = recording.join(context, (self, operands), memories)
            # Host memory has an owner, and is never part of a recording.
            own = [(name, x) for name, x in operands.items() if x.owner is None]
            accesses.note(x.access(name in self.written) for name, x in own)
        if self._errors and recording:
            operands[REPORTS] = recording.reports.words(self._errors)
        elif self._errors:
            operands[REPORTS] = upload(
                context, np.full(len(self._errors), NOTHING_FOUND, np.uint32)
            )
        places = {name: (x.memory, x.offset) for name, x in operands.items()}
        starts, scratch_bytes = self._scratch_layout
        if starts:
            block = scratch.take(scratch_bytes, context.allocate)
            places |= {name: (block, start) for name, start in starts.items()}
        for launch in self._launches:
            step: Filled | Callable[[], None]
            if isinstance(launch, _HostStep):
                filled = (_at(x, *places[x.memory.name]) for x in launch.operands)
                step = functools.partial(launch.function, context, *filled)
                step()
            else:
                step = launch.filled(places, numbers)
                # Every launch holds all the memory, so the last one answers for its size.
                nbytes = self._nbytes if launch is self._launches[-1] else 0
                context.submit(*step, (places, step, operands), nbytes)
            if recording:
                recording.steps.append(step)
        if starts:
            scratch.give_back(block)
        if loans.any_lent(memories):
            context.wait()


def _distinct_bytes(x: Operand) -> int:
    sizes = (size for size, stride in zip(x.shape, x.strides, strict=True) if stride)
    return math.prod(sizes) * x.dtype.itemsize


def planned(
    context: Context, planner: Planner, options: tuple[Hashable, ...], operands: Operands
) -> Plan:
    """The plan of this call, from the cache if it is there."""
    layouts = [(name, x.dtype, x.shape, x.strides, x.address % 4) for name, x in operands.items()]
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


def _at(x: Operand, memory: Any, offset: int) -> Operand:
    return Operand(memory, offset + x.offset, x.shape, x.strides, x.dtype)
