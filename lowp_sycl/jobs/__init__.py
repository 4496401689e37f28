"""The jobs on whole models that the command runs: `quantize`, `evaluate` and `compare`.

Their keywords are the command's flags, with "_" for "-". Each returns a result, whose `notices`
are what the command would tell, and prints nothing unless `progress=True`.
"""

from lowp_sycl.jobs.api import compare, evaluate, quantize
from lowp_sycl.jobs.results import Comparison, Evaluation, FormatCost, Output, TensorCost

__all__ = [
    "Comparison",
    "Evaluation",
    "FormatCost",
    "Output",
    "TensorCost",
    "compare",
    "evaluate",
    "quantize",
]
