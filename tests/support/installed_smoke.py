"""Run by tools/check_packages.sh: what differs between the oneAPI generations, and the files that
a package must hold."""

import pickle
from pathlib import Path

import dpnp
import numpy as np

import lowp_sycl as lp

package = Path(lp.__file__).parent
assert "site-packages" in package.parts
assert (package / "py.typed").is_file()
assert Path(lp.get_include(), "lowp", "types.hpp").is_file()

host = np.linspace(-4, 4, 8 * 256).reshape(8, 256).astype("f2")
x = dpnp.asarray(host)
for key in (np.s_[...], np.s_[1:, ::-3], np.s_[2, 5], np.s_[:0]):
    expected = np.tanh(host[key].astype("f8")).astype("f2")
    assert np.array_equal(dpnp.asnumpy(lp.tanh(x[key]) + 0), expected)
    assert np.array_equal(dpnp.asnumpy(lp.bitcast(x[key], "int16")), host[key].view("i2"))

narrow = pickle.loads(pickle.dumps(lp.asarray(x, "bfloat16").T[1:]))
assert np.array_equal(lp.asnumpy(narrow), host.astype("bfloat16").T[1:])
assert "bfloat16" in repr(narrow)
for name in ("q4_k", "int8", "mxfp8_e4m3"):
    restored = lp.dequantize(lp.quantize(x[1:], name))
    assert np.abs(dpnp.asnumpy(restored) - host[1:]).max() < 0.51
print("the installed package works")
