"""The thread that brings a model's file into memory."""

import threading
import time
from pathlib import Path

import numpy as np

from lowp_sycl.models import read_ahead
from lowp_sycl.models.mapped import FileTensor

MEBIBYTE = 1 << 20


def test_it_stays_within_its_window_and_ends_with_the_job(monkeypatch):
    monkeypatch.setattr(read_ahead, "WINDOW_BYTES", 8 * MEBIBYTE)
    touched = []

    class Watched(np.ndarray):
        def max(self):
            touched.append(self.size * self.strides[0] // MEBIBYTE)

    def reaches(mebibytes):
        deadline = time.monotonic() + 60
        while sum(touched) < mebibytes and time.monotonic() < deadline:
            time.sleep(0.01)
        time.sleep(0.05)
        return sum(touched) == mebibytes

    data = np.zeros(2 * MEBIBYTE, np.uint8).view(Watched)
    tensors = [FileTensor(str(k), "uint8", data.shape, data, Path()) for k in range(20)]
    threads = threading.active_count()
    with read_ahead.reading_ahead(tensors) as done:
        assert reaches(8)
        for tensor in tensors[:2]:
            done(tensor.chunk(0, (1, tensor.size)))
        assert reaches(12)
    assert (sum(touched), threading.active_count()) == (12, threads)
