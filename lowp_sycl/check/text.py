"""A result in words, as the command prints it and as lowp_sycl.testing reports it."""

from __future__ import annotations

from collections.abc import Iterator

from lowp_sycl.check.results import FAIL, UNSUPPORTED, Result


def _figures(result: Result, copy_bandwidth: float | None) -> list[str]:
    figures = [result.path] if result.path else []
    if result.max_ulp is not None:
        figures.append(f"max ulp {result.max_ulp:.3g}")
    if result.nmse is not None:
        figures.append(f"NMSE {result.nmse:.2g}")
    if result.reference not in (None, "numpy"):
        figures.append(f"against {result.reference}")
    if result.seconds and result.elements:
        figures += [f"{result.runs} runs", f"{result.seconds * 1e6:.1f} us/run"]
        figures.append(f"{result.elements / result.seconds / 1e9:.3f} G elements/s")
    if result.bytes_per_second and copy_bandwidth:
        figures.append(f"{result.bytes_per_second / 1e9:.2f} GB/s")
        figures.append(f"{result.bytes_per_second / copy_bandwidth:.0%} of copy")
    return figures


def lines(
    mode: str, result: Result, copy_bandwidth: float | None = None, label: str | None = None
) -> Iterator[str]:
    """`label` stands in for the case's name."""
    label = label or result.key
    if result.status == UNSUPPORTED:
        yield f"  {label}: not supported [{result.reason}]"
        return
    word = "FAIL" if result.status == FAIL else "SUPPORTED" if mode == "support" else "OK"
    figures = ", ".join(_figures(result, copy_bandwidth))
    yield f"  {label}: {word}" + (f" [{figures}]" if figures else "")
    for detail in result.reason, result.note, result.command and f"repeat: {result.command}":
        if detail:
            yield f"      {detail}"
