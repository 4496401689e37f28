"""What each of a model's tensors becomes. `quantize`, `compare` and `nn.quantize_model` all ask
here, and the modules of rules/ give the answers."""

from __future__ import annotations

import abc
import collections
import enum
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from lowp_sycl.errors import LowpValueError
from lowp_sycl.models.mapped import FileTensor, Floats, TensorInfo
from lowp_sycl.quant.hessian import Hessian
from lowp_sycl.quant.spec import Spec

Tensor = TypeVar("Tensor", bound=TensorInfo)


class Role(enum.Enum):
    """What a tensor is to its model. The value names it to a user."""

    LINEAR = "a linear layer"
    EXPERT = "an expert"
    EMBEDDING = "an embedding"
    HEAD = "a head"
    ROUTER = "a router"
    TOWER = "part of a vision or audio tower"
    #: Norms, biases, convolutions and the like.
    OTHER = "no linear layer"
    #: Masks, indices and caches, which no figure counts.
    BUFFER = "no weight"


@dataclass(frozen=True)
class Override:
    """Tensors in whose names `pattern` is found get `spec`. With None they stay as they are."""

    pattern: re.Pattern[str]
    spec: Spec | None
    #: As the user typed it.
    option: str


@dataclass(frozen=True, eq=False)
class Step(Generic[Tensor]):
    tensor: Tensor
    #: What it becomes. None if it stays as it is.
    target: Spec | None = None
    #: What was asked for. None if it was to stay.
    wanted: Spec | None = None
    override: Override | None = None
    #: Why it stays, where that is worth telling.
    reason: str = ""

    @property
    def type(self) -> str:
        """After the step."""
        return str(self.target or self.tensor.type)

    @property
    def nbytes(self: Step[FileTensor]) -> int:
        """The size of the tensor's codes and scales after the step."""
        tensor, target = self.tensor, self.target
        if target is None:
            return tensor.nbytes
        return target.nbytes(tensor.shape, tensor.type) + 4 * tensor.experts * target.has_factor

    @property
    def falls_back(self) -> bool:
        return self.wanted is not None and str(self.wanted) != self.type


FileStep = Step[FileTensor]


class Guide(Protocol):
    """What is known of the activations that meet each weight."""

    @property
    def is_informed(self) -> bool:
        """Whether it knows anything."""

    def has(self, tensor: FileTensor) -> bool: ...

    def of(self, tensor: FileTensor) -> Floats | None:
        """The importance of its columns, with a row for each expert."""

    def hessian(self, tensor: FileTensor, expert: int) -> Hessian | None: ...


class Recipe(abc.ABC, Generic[Tensor]):
    """All that decides a model's steps, but for the format."""

    def __init__(self, roles: Mapping[Tensor, Role]) -> None:
        self.roles = dict(roles)
        #: The first that matches wins.
        self.overrides: list[Override] = []

    @property
    def weights(self) -> list[Tensor]:
        return [tensor for tensor, role in self.roles.items() if role is not Role.BUFFER]

    @property
    def size(self) -> int:
        """How many values the weights have."""
        return sum(tensor.size for tensor in self.weights)

    @property
    def matrices(self) -> list[Tensor]:
        """Those that some format or override can quantize."""
        return [t for t in self.weights if self.roles[t] is not Role.OTHER]

    def require_matrices(self, model: object) -> None:
        if not any(tensor.size for tensor in self.matrices):
            raise LowpValueError(
                f"{model} holds no weights to quantize: none of its {len(self.roles)} tensors is "
                "a floating-point matrix named as a weight"
            )

    def override_of(self, *names: str) -> Override | None:
        return next((o for o in self.overrides if any(map(o.pattern.search, names))), None)

    @abc.abstractmethod
    def uniform(self, spec: Spec) -> list[Step[Tensor]]:
        """A step for each tensor, in the order of `roles`."""


def fallbacks(steps: Iterable[Step[Tensor]]) -> dict[tuple[str, str], list[Tensor]]:
    """The tensors that did not get what was asked for, by that type and the one they got."""
    groups = collections.defaultdict(list)
    for step in steps:
        if step.falls_back:
            groups[str(step.wanted), step.type].append(step.tensor)
    return groups
