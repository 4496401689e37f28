"""Comparing a run with the JSON of an earlier one."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lowp_sycl.check.results import FAIL, FORMAT, OK, OWN, UNSUPPORTED, VERSION, Result, counts
from lowp_sycl.errors import LowpValueError

MAX_BYTES = 1 << 28
_TEXT, _NUMBER = (str, type(None)), (float, int, type(None))
#: The fields of a case that are compared, with their types.
_FIELDS: dict[str, Any] = {
    **{"name": str, "op": str, "status": str},
    **{"path": _TEXT, "input_hash": _TEXT, "hash": _TEXT, "seconds": _NUMBER},
}


class Baseline:
    def __init__(self, path: Path, modes: Sequence[str], slowdown: float) -> None:
        """The run must be from one of `modes`. `slowdown` is the ratio of times from which a case
        counts as slower."""
        self.path, self.slowdown = path, slowdown
        self._remedy = f"write one with `lowp-sycl {modes[0]} --output json`"
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise self._error(f"is past the limit of {MAX_BYTES >> 20} MiB")
        try:
            run = json.loads(content)
        except (ValueError, RecursionError) as error:
            raise self._error(f"is not valid JSON ({error})") from error
        if not isinstance(run, dict) or run.get("format") != FORMAT:
            raise self._error("is not the output of a run")
        if run.get("version") != VERSION:
            raise self._error(f"has version {run.get('version')!r}, and only {VERSION} is known")
        if run.get("mode") not in modes:
            raise self._error(f"is from `{run.get('mode')}`, not from `{'` or `'.join(modes)}`")
        self.mode: str = run["mode"]
        self.seed: int = self._field(run, "seed", int, "the run")
        if self.seed < 0:
            raise self._error("has a negative seed")
        device = self._field(run, "device", dict, "the run")
        self.device = f"{device.get('name')}, driver {device.get('driver')}"
        self.cases: dict[str, Result] = {}
        for k, case in enumerate(self._field(run, "cases", list, "the run")):
            old = Result(**{n: self._field(case, n, t, f"case {k}") for n, t in _FIELDS.items()})
            if old.status not in (OK, FAIL, UNSUPPORTED):
                raise self._error(f"has the unknown status {old.status!r} in case {k}")
            if old.seconds is not None and not old.seconds > 0:
                raise self._error(f"has a time of {old.seconds} in case {k}")
            old.backend = self._field(case, "backend", _TEXT, f"case {k}") or OWN
            self.cases[old.key] = old

    def _error(self, cause: str) -> LowpValueError:
        return LowpValueError(f"--baseline: {self.path} {cause}; {self._remedy}")

    def _field(self, record: Any, name: str, types: Any, where: str) -> Any:
        if not isinstance(record, dict) or not isinstance(record.get(name), types):
            raise self._error(f'has no usable "{name}" in {where}')
        return record.get(name)

    def same_inputs(self, new: Result) -> bool:
        return new.key in self.cases and self.cases[new.key].input_hash == new.input_hash

    def conclusion(self, found: Sequence[Result]) -> str:
        shared = [result for result in found if result.key in self.cases]
        text = (
            f"{counts(found)['regressions']} regressions in the {len(shared)} cases shared "
            f"with {self.path.name} ({self.device})"
        )
        hashed = [result for result in shared if result.hash and self.cases[result.key].hash]
        if unlike := sum(not self.same_inputs(result) for result in hashed):
            text += f"; {unlike} had other inputs, so their outputs were not compared"
        return text

    def is_slower(self, new: Result) -> bool:
        """Noise only adds time, so even the best new sample must be behind the old median."""
        old = self.cases.get(new.key)
        if old is None or old.seconds is None or new.best_seconds is None:
            return False
        return new.best_seconds > old.seconds * self.slowdown

    def regression(self, new: Result) -> str | None:
        old = self.cases.get(new.key)
        if old is None:
            return None
        if new.status == FAIL and old.status != FAIL:
            return "new failure"
        if new.status == UNSUPPORTED and old.status != UNSUPPORTED:
            return f"lost support: {new.reason}"
        if (old.path, new.path) == ("native", "emulated"):
            return "lost support: it was native, and is emulated"
        repaired = (old.status, new.status) == (FAIL, OK)
        if (
            old.hash
            and new.hash
            and old.hash != new.hash
            and self.same_inputs(new)
            and not repaired
        ):
            return f"changed output: the hash was {old.hash}, and is {new.hash}"
        if self.is_slower(new):
            assert new.seconds is not None and old.seconds is not None
            return f"slowdown: it takes {new.seconds / old.seconds:.2f} times as long"
        return None
