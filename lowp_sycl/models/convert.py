"""Writing a GGUF model in other types."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import BinaryIO

import numpy as np

from lowp_sycl._extras import require
from lowp_sycl.models import values
from lowp_sycl.models.gguf_file import SPLIT_KEYS, GgufModel
from lowp_sycl.models.gguf_types import FLOATS, file_type, tensor_types
from lowp_sycl.models.plan import Step
from lowp_sycl.models.stored import Bytes, Chunk
from lowp_sycl.quant import Quantized
from lowp_sycl.runtime.devices import DeviceLike

Progress = Callable[[Chunk], None]
"""Called with each chunk when it is done."""


def check_sources(steps: Sequence[Step], allow_requantize: bool) -> None:
    for step in steps:
        if step.converts:
            values.check_readable(step.tensor)
            if step.tensor.type not in (*FLOATS, "float64") and not allow_requantize:
                raise step.tensor.error(
                    f"is already {step.tensor.type}, and quantizing twice loses more than once; "
                    "start from an F16, BF16 or F32 model, or pass --allow-requantize"
                )


class Conversion:
    """One output file: its size is known before anything is computed."""

    def __init__(self, model: GgufModel, steps: Sequence[Step], default: str) -> None:
        from lowp_sycl.models.gguf_header import rewritten

        changes = {
            "general.quantization_version": require("gguf").GGML_QUANT_VERSION,
            "general.file_type": file_type(default),
            **dict.fromkeys(SPLIT_KEYS),
        }
        tensors = [(step.tensor, tensor_types()[step.type]) for step in steps]
        self._steps = steps
        self._header = rewritten(model.header, changes, tensors)
        self._alignment = int(model.header.alignment)

    @property
    def file_bytes(self) -> int:
        sizes = [len(self._header), *(step.nbytes for step in self._steps)]
        return sum(size + -size % self._alignment for size in sizes)

    def write(self, file: BinaryIO, device: DeviceLike, progress: Progress) -> None:
        """Each chunk is written while the next is computed, so two at most are in memory."""
        with ThreadPoolExecutor(1) as writer:
            writing: Future[int] = writer.submit(file.write, self._header)
            for piece in self._pieces(device, progress):
                writing.result()
                writing = writer.submit(file.write, piece.data)
            writing.result()

    def _padding(self, size: int) -> Iterator[Bytes]:
        if size % self._alignment:
            yield np.zeros(-size % self._alignment, np.uint8)

    def _pieces(self, device: DeviceLike, progress: Progress) -> Iterator[Bytes]:
        yield from self._padding(len(self._header))
        for step in self._steps:
            for chunk in values.chunks(step.tensor, device):
                if step.converts:
                    result = values.convert(chunk, values.read(chunk, device), step.type, device)
                    yield result.data if isinstance(result, Quantized) else result.view(np.uint8)
                else:
                    values.check_kept(chunk, device)
                    yield chunk.data
                progress(chunk)
            yield from self._padding(step.nbytes)
