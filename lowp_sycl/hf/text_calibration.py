"""Calibrates a model's folder on a text. Neither model nor statistics need fit in memory."""

from __future__ import annotations

import contextlib
import mmap
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lowp_sycl.errors import LowpError
from lowp_sycl.hf.streaming import open_streamed
from lowp_sycl.hf.texts import chunks_of
from lowp_sycl.models.mapped import Floats
from lowp_sycl.models.statistics import Statistics
from lowp_sycl.nn.calibration import Recorder
from lowp_sycl.nn.onednn import OneDnnProducts

#: The tokens that go through the model together. More gain nothing on a CPU, and take memory.
_BATCH_TOKENS = 2048
#: A process may have only so many mappings, so the sums share large ones.
_MAPPING_BYTES = 1 << 28


class _HeadReached(BaseException):
    """Ends a forward pass, whose logits are not needed."""


class _Spool:
    """Memory in nameless files, which the system writes out when it runs short."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._rest = folder, np.empty(0, np.float32)

    def zeros(self, size: int) -> Floats:
        if self._rest.size < size * size:
            nbytes = max(4 * size * size, _MAPPING_BYTES)
            try:
                with tempfile.TemporaryFile(dir=self._folder) as file:
                    # A full disk would otherwise end the process at a later write.
                    os.posix_fallocate(file.fileno(), 0, nbytes)
                    self._rest = np.frombuffer(mmap.mmap(file.fileno(), nbytes), np.float32)
            except OSError as error:
                raise LowpError(f"{self._folder} cannot hold the statistics: {error}") from error
        taken, self._rest = np.split(self._rest, [size * size])
        return taken.reshape(size, size)


def calibrate_on_text(
    folder: Path,
    text: Path,
    most_chunks: int,
    scratch: Path,
    queue: Any,
    progress: Callable[[float], None],
) -> Statistics:
    """Of a longer text, evenly spaced chunks are taken. The statistics lie in `scratch`."""
    streamed = open_streamed(folder, queue)
    chunks = chunks_of(text, folder, streamed.model.config)
    chunks = chunks[
        torch.linspace(0, len(chunks) - 1, min(most_chunks, len(chunks))).round().long()
    ]
    recorder = Recorder(streamed.model, _Spool(scratch).zeros)
    streamed.on_load = recorder.watch
    recorder.watch()

    def stop(head: Any, inputs: Any) -> None:
        recorder.note(inputs[0].flatten(end_dim=-2), head.weight.T)
        raise _HeadReached

    if isinstance(head := streamed.model.get_output_embeddings(), torch.nn.Linear):
        head.register_forward_pre_hook(stop)
    for batch in chunks.split(max(_BATCH_TOKENS // chunks.shape[1], 1)):
        progress(recorder.tokens / chunks.numel())
        with contextlib.suppress(_HeadReached), OneDnnProducts(), recorder:
            streamed(batch)
        recorder.tokens += batch.numel()
    return recorder.statistics()
