"""What the functions that change a whole model tell their caller."""

from __future__ import annotations

from typing import Any

import torch

from lowp_sycl._text import listed
from lowp_sycl.errors import LowpTypeError, warn

#: For each thing to tell, the names of the tensors that it is about.
Notes = dict[str, list[str]]


def check_model(model: Any) -> None:
    if not isinstance(model, torch.nn.Module):
        raise LowpTypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")


def report(function: str, notes: Notes) -> None:
    """One warning at the user's call, with a line for each note."""
    if lines := "".join(f"\n  {note}: {listed(names)}" for note, names in notes.items() if names):
        warn(f"{function}:{lines}")
