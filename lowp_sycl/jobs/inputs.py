"""The user's own files that `quantize` reads, which no output may replace or give away."""

from __future__ import annotations

import os
from pathlib import Path

from lowp_sycl._extras import imported
from lowp_sycl.errors import LowpValueError
from lowp_sycl.jobs.options import Options
from lowp_sycl.models.output import check_output


class Inputs:
    def __init__(self, options: Options) -> None:
        self.calibrating, self._force = (own := options.calibrating), options.force
        self.corpus = None
        if own.data is not None:
            self.corpus = imported("lowp_sycl.jobs.data").Corpus(own.data, own.column, "train")
        #: Those that calibrate. No one may read the output who may not read them.
        self.data: list[Path] = [*filter(None, [own.statistics])]
        self.data += self.corpus.files if self.corpus else []
        self.files = [*self.data, *options.rule_files]

    def check_saved(self, sources: list[Path], outputs: list[Path]) -> None:
        """That --save-statistics replaces none of the run's other files."""
        if saved := self.calibrating.save_statistics:
            check_output(saved, sources, self._force)
            if os.path.realpath(saved) in map(os.path.realpath, outputs):
                raise LowpValueError(f"{saved} is the output; give --save-statistics another name")
            if not os.access(saved.parent, os.W_OK):
                raise LowpValueError(f"{saved} cannot be written: its folder is read-only")
