"""lowp-sycl limits."""

from __future__ import annotations

import argparse

from lowp_sycl.dtypes.formats import DTYPES, DType, resolve
from lowp_sycl.dtypes.limits import limits_of


def _table(dtype: DType) -> str:
    limits, lines = limits_of(dtype), [dtype.name]
    for name, value in vars(limits).items():
        if name in ("dtype", "bits"):
            continue
        code = f"0x{limits.bits[name]:0{2 * dtype.itemsize}X}" if name in limits.bits else ""
        lines.append(f"  {name:19}{str(value).lower():26}{code}".rstrip())
    return "\n".join(lines)


def run(arguments: argparse.Namespace) -> int:
    if arguments.dtype is None:
        dtypes = [dtype for dtype in DTYPES.values() if dtype.is_float]
    else:
        dtypes = [resolve(arguments.dtype, "DTYPE")]
    print("\n\n".join(map(_table, dtypes)))
    return 0
