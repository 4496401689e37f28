"""The shipped hashes are libggml's, for inputs that no version of NumPy changes."""

from types import SimpleNamespace

import libggml
import numpy as np
import pytest
import record_ggml_hashes

from lowp_sycl.check import ggml_hashes, samples
from lowp_sycl.check.cases import quantized


@pytest.mark.slow
def test_the_hashes_are_libggmls_and_need_only_numpys_raw_bits(monkeypatch):
    """If a case has changed, run `make ggml-hashes`."""

    def without_methods(bits, real=np.random.Generator):
        # `integers` fills the gaps of a strided view, which are no input.
        gaps = real(np.random.PCG64()).integers
        return SimpleNamespace(bit_generator=bits, integers=gaps)

    monkeypatch.setattr(np.random, "Generator", without_methods)
    assert record_ggml_hashes.computed(libggml.library()) == ggml_hashes.shipped()


def test_every_case_of_a_format_that_libggml_has_is_hashed():
    unhashed = [case for case in quantized.standard() if case.name not in ggml_hashes.shipped()]
    # Build 9222 is older than q2_0, whose reference is NumPy.
    assert {case.fmt.name for case in unhashed if case.fmt.ggml_type is not None} == {"q2_0"}


def test_portable_values_are_spread_as_their_names_say():
    random = samples.Portable(np.random.default_rng(0))
    normal, uniform = random.standard_normal(20000), random.uniform(1, 3, 20000)
    assert abs(normal.mean()) < 0.03 and abs(normal.std() - 1) < 0.03
    assert 1 <= uniform.min() < 1.01 and 2.99 < uniform.max() < 3
    assert set(random.integers(-2, 3, 200)) == {-2, -1, 0, 1, 2}
    # Of Student's t with two degrees of freedom, 1% lies past 9.92.
    assert 0.005 < (np.abs(random.standard_t(2, 20000)) > 9.92).mean() < 0.015
