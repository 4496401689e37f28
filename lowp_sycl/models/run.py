"""The one loop over a model: read a chunk, quantize it, and hand the result to a sink."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Protocol

from lowp_sycl.array.kinds import OfKind
from lowp_sycl.errors import LowpValueError
from lowp_sycl.models import values
from lowp_sycl.models.mapped import Chunk, FileTensor, Progress
from lowp_sycl.models.recipe import FileStep, Guide
from lowp_sycl.models.rules.fused import joined
from lowp_sycl.quant.ggml.faults import BadBlockError
from lowp_sycl.quant.spec import Result, Spec
from lowp_sycl.runtime.devices import DeviceLike


class Sink(Protocol):
    def take(self, step: FileStep, chunk: Chunk, x: OfKind, result: Result | None) -> None:
        """`x` holds the chunk's values. A step with no target has no result, and perhaps no `x`."""


class Quantizer:
    """Quantizes the chunks of a model's tensors, so that the parts of each fit together."""

    def __init__(self, steps: Sequence[FileStep], guide: Guide, device: DeviceLike) -> None:
        self.guide, self.device = guide, device
        self._sharing = {tensor: tensors for tensors in joined(steps) for tensor in tensors}
        self.peak = functools.cache(lambda tensor: values.peak(tensor, device))

    def chunks(self, tensor: FileTensor, specs: Sequence[Spec], is_guided: bool) -> Iterable[Chunk]:
        """A tensor is cut only between values that share no scale."""
        heights = [spec.block_rows for spec in specs if not spec.is_ggml]
        importance = self.guide.of(tensor) if is_guided else None
        return values.chunks(tensor, self.device, importance, math.lcm(*heights) if heights else 0)

    def result(self, chunk: Chunk, x: OfKind, spec: Spec) -> Result:
        tensor, device = chunk.tensor, self.device
        sharing = self._sharing.get(tensor, [tensor]) if spec.has_tensor_scale else ()
        peak = max(map(self.peak, sharing), default=None)
        hessian = None if spec.is_float else self.guide.hessian(tensor, chunk.expert)
        try:
            # Of the tensors that need importance, recipes let only the embeddings and the output
            # come here without any.
            result = spec.quantize(
                x,
                tensor.type,
                peak=peak,
                importance=chunk.importance,
                hessian=hessian,
                is_calibrated=True,
                device=device,
            )
        except LowpValueError as error:
            values.check_finite(chunk, x, device)
            index = error.index if isinstance(error, BadBlockError) else 0
            raise values.bad_value(chunk, x, index, str(spec)) from error
        if spec.is_float and (bad := values.first_not_finite(result.value, device)) is not None:
            values.check_finite(chunk, x, device)
            raise values.bad_value(chunk, x, bad, spec.name)
        return result


def run(
    plans: Sequence[Sequence[FileStep]], quantizer: Quantizer, sink: Sink, progress: Progress
) -> None:
    """Each of `plans` has a step for each of the same tensors. With several, a chunk goes through
    all of them while it is on the device, and those with the same target share the work."""
    device = quantizer.device
    for steps in zip(*plans, strict=True):
        tensor, specs = steps[0].tensor, list(dict.fromkeys(s.target for s in steps if s.target))
        is_read = bool(specs) or any(step.wanted for step in steps)
        for chunk in quantizer.chunks(tensor, specs, is_read):
            x = None
            if specs:
                x = (values.resident if len(plans) > 1 else values.read)(chunk, device)
            else:
                values.check_kept(chunk, device)
            for spec in None, *specs:
                result = spec and quantizer.result(chunk, x, spec)
                for step in steps:
                    if step.target == spec:
                        sink.take(step, chunk, x, result)
            progress(chunk)
