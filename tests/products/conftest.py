import numpy as np
import pytest

from lowp_sycl.runtime import interop


@pytest.fixture
def by_onemkl(monkeypatch):
    """The sizes (n, k, m) and the type of each product that oneMKL is given."""
    shapes, gemm = [], interop.gemm

    def spy(out, a, b):
        assert a.dtype == b.dtype and out.dtype == np.float32
        shapes.append((*a.shape, b.shape[1], a.dtype))
        gemm(out, a, b)

    monkeypatch.setattr(interop, "gemm", spy)
    return shapes
