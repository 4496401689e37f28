"""Takes batches through a model one layer at a time, and stops at any product within a layer.

Each run calls the whole model, so that its own code makes the masks and positions. The layers that
are done return what they gave before, and the run ends as soon as it has what it came for. That is
right only if a layer passes nothing on in ways that a Stream does not keep. `Layerwise.follows`
tries that out.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from lowp_sycl.hf.streaming import CannotRun, Streamed, wrapped
from lowp_sycl.models.rules.modules import Place
from lowp_sycl.nn.fast_paths import FastPaths
from lowp_sycl.nn.watching import Watcher, address, aten, identity, weights_of

#: Stands for all that follows the last layer, such as the head.
AFTER_LAYERS = ""
#: Ops that may lie between a product and its sum. A part's output is copied there, to be kept.
_PASSING = (aten._unsafe_view.default, aten._to_copy.default)


class Stop(BaseException):
    """Ends a run of the model."""


@dataclasses.dataclass
class Product:
    places: list[Place]
    #: The activations, a row for each.
    x: Tensor
    #: The result plus what it is added to next, as a rule the residual stream. None if nothing is.
    total: Tensor | None = None


class Tap(Watcher):
    """Lists the products of its weights."""

    def __init__(self, weights: list[list[Place]]) -> None:
        super().__init__(weights)
        self.products: list[Product] = []
        #: Called before each product, and once its `total` is known. They may raise Stop.
        self.before: Callable[[], None] = lambda: None
        self.after: Callable[[], None] = lambda: None
        self._result: Tensor | None = None

    def see(self, places: list[Place], expert: int, x: Tensor) -> None:
        self.products.append(Product(places, x))
        self.before()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        count, last = len(self.products), self._result
        result = super().__torch_dispatch__(op, types, args, kwargs)
        if len(self.products) > count:
            product = self.products[-1]
            is_plain = op in (aten.mm.default, aten.addmm.default) and args[-2] is product.x
            is_whole = result.shape[-1] == len(product.places[0].matrices)
            self._result = result if is_plain and is_whole else None
        elif last is not None and not (op.is_view or op in _PASSING):
            self._result = None
            is_sum = op in (aten.add.Tensor, aten.add_.Tensor) and not kwargs
            terms = [x for x in args if isinstance(x, Tensor) and x.is_contiguous()] * is_sum
            own = [x for x in terms if address(x) == address(last) and x.shape == result.shape]
            if own and (result.shape[-1], result.numel()) == (last.shape[-1], last.numel()):
                self.products[-1].total = result.reshape(last.shape)
            self.after()
        return result


@dataclasses.dataclass
class Stage:
    """Weights of one layer that are quantized together."""

    weights: list[list[Place]]
    #: Whether they share one input, with a row for each token. Otherwise they are such as experts,
    #: which the float and the quantized model may send different tokens to.
    is_paired: bool = True
    #: Whether its one weight's Product has a `total`.
    is_added: bool = False


class Stream:
    """What one version of the model has computed so far."""

    def __init__(self, batches: int, changes: bool = False) -> None:
        #: Whether its weights are being quantized.
        self.changes = changes
        #: The values that it has in place of the model's own, by the weight's first place.
        self.weights: dict[Place, Tensor] = {}
        #: For each batch, by the path of a list of layers, the output of its last finished layer.
        self.outputs: list[dict[str, Any]] = [{} for _ in range(batches)]
        #: For each batch, the outputs of the present layer's finished parts, such as its attention.
        self.parts: list[dict[Any, Any]] = [{} for _ in range(batches)]
        #: For each batch, by their names, the arguments that the layers fill for each other.
        self.shared: list[dict[str, Any]] = [{} for _ in range(batches)]


def _copied(output: Any, device: Any) -> Any:
    """The model may go on to write to its tensors."""
    return tree_map_only(Tensor, lambda x: x.to(device, copy=True), output)


def _list_of(prefix: str) -> str:
    return prefix.rstrip(".").rpartition(".")[0]


class Layerwise:
    def __init__(self, streamed: Streamed, sample: Tensor) -> None:
        """`sample` is a few tokens, on which it watches what the model does."""
        self._streamed, self._sample = streamed, sample
        self._weights = weights_of(streamed.model)
        calls: list[Any] = []
        tap = Tap(self._weights)
        with contextlib.ExitStack() as stack:
            for layer in streamed.layers.values():
                for module in layer, *layer.children():
                    hook = module.register_forward_pre_hook(lambda own, _: calls.append(own))
                    stack.enter_context(hook)
            with streamed.watched(tap), FastPaths(may_round=True), tap:
                self._expected = streamed(sample)
        self._products, self._calls = tap.products, collections.Counter(calls)
        prefixes = {layer: prefix for prefix, layer in streamed.layers.items()}
        #: The prefixes of the layers that run, in their order.
        self.layers = [*(prefixes[own] for own in calls if own in prefixes), AFTER_LAYERS]
        #: By a weight's name, the prefix of its layer.
        self._homes = {
            own.name: next(prefix for prefix in self.layers if own.name.startswith(prefix))
            for own, *_ in self._weights
        }
        self._done: list[str] = []
        self._present = AFTER_LAYERS
        #: Whether the parts that finish now are final, and are worth keeping.
        self._keeps_parts = True

    def follows(self) -> bool:
        """Whether the model gives the same output when it runs a layer at a time."""
        if len(self.layers) == 1 or len(set(self.layers)) < len(self.layers):
            return False
        stream = Stream(1)
        try:
            for _ in self.in_turn():
                # The first run leaves the parts' outputs, and the second uses them.
                self._run(stream, 0, self._sample)
                found = self._run(stream, 0, self._sample, finishes=True)
        except CannotRun:
            return False
        pairs = zip(tree_leaves(found), tree_leaves(self._expected), strict=True)
        return all(
            torch.allclose(x, y, 0, 1e-4 * float(y.nan_to_num(0, 0, 0).abs().max()), True)
            for x, y in pairs
            if torch.is_tensor(x)
        )

    def stages(self, prefix: str, wanted: set[str]) -> list[Stage]:
        """Those of a layer, in the order of their products. `wanted` has the weights' names."""

        def is_own(places: list[Place]) -> bool:
            return places[0].name in wanted and self._homes[places[0].name] == prefix

        products = [product for product in self._products if is_own(product.places)]
        counts = collections.Counter(product.places[0].name for product in products)
        stages: dict[object, Stage] = {}
        for product in products:
            first = product.places[0]
            is_routed = first.held.ndim == 3 or ".experts." in first.name
            if is_routed or counts[first.name] > 1 or len(product.x) != self._sample.numel():
                stage = stages.setdefault(None, Stage([], is_paired=False))
            else:
                stage = stages.setdefault(identity(product.x), Stage([]))
                stage.is_added = product.total is not None and not stage.weights
            stage.weights += [product.places] * (product.places not in stage.weights)
        # Other tokens may reach those that the sample did not.
        rest = [own for own in self._weights if is_own(own) and own[0].name not in counts]
        if rest and prefix != AFTER_LAYERS:
            stages.setdefault(None, Stage([], is_paired=False)).weights += rest
        return list(stages.values())

    def in_turn(self) -> Iterator[str]:
        """Each layer's prefix, while it is in memory. `finish` must then run for every batch."""
        for number, prefix in enumerate(self.layers):
            self._done, self._present = self.layers[:number], prefix
            with self._streamed.holding(prefix):
                yield prefix

    def product(self, stream: Stream, number: int, batch: Tensor, stage: Stage) -> Product | None:
        """The first of a paired stage."""
        tap = Tap(stage.weights[:1])

        def stop() -> None:
            raise Stop

        def keep_no_more() -> None:
            # What follows will change with this weight, unless the stream keeps its floats.
            self._keeps_parts = not stream.changes

        tap.before, tap.after = keep_no_more if stage.is_added else stop, stop
        self._run(stream, number, batch, tap)
        return next(iter(tap.products), None)

    def watch(self, stream: Stream, number: int, batch: Tensor, watcher: Watcher) -> None:
        """Runs the whole layer, and keeps nothing of it."""
        self._run(stream, number, batch, watcher, keeps_parts=False)
        stream.parts[number] = {}

    def finish(self, stream: Stream, number: int, batch: Tensor) -> None:
        if self._present != AFTER_LAYERS:
            self._run(stream, number, batch, finishes=True, keeps_parts=False)

    def _run(
        self,
        stream: Stream,
        number: int,
        batch: Tensor,
        watcher: Watcher | None = None,
        finishes: bool = False,
        keeps_parts: bool = True,
    ) -> Any:
        """The model's output, if the run gets that far."""
        layers, device, parts = self._streamed.layers, self._streamed.device, stream.parts[number]
        outputs, self._keeps_parts = _copied(stream.outputs[number], device), keeps_parts

        def done(prefix: str, *_: Any, **__: Any) -> Any:
            return outputs[_list_of(prefix)]

        def present(forward: Any, /, *args: Any, **kwargs: Any) -> None:
            # Gemma's layers leave keys and values for later ones in a dict that they are given.
            for name, value in kwargs.items():
                if isinstance(value, dict | collections.UserDict) and not value:
                    kwargs[name] = stream.shared[number].setdefault(name, value)
            output = forward(*args, **kwargs)
            if finishes:
                stream.outputs[number][_list_of(self._present)] = _copied(output, "cpu")
                parts.clear()
            raise Stop

        def part(module: Any, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
            if module in parts:
                return _copied(parts[module], device)
            output = forward(*args, **kwargs)
            if self._keeps_parts:
                parts[module] = _copied(output, "cpu")
            return output

        with contextlib.ExitStack() as stack:
            for prefix in self._done:
                stack.enter_context(wrapped(layers[prefix], functools.partial(done, prefix)))
            if (layer := layers.get(self._present)) is not None:
                stack.enter_context(wrapped(layer, present))
                for module in layer.children():
                    if self._calls[module] == 1 and any(x.ndim > 1 for x in module.parameters()):
                        stack.enter_context(wrapped(module, functools.partial(part, module)))
            for place, values in stream.weights.items():
                stack.callback(setattr, place.held, "data", place.held.data)
                place.held.data = values
            stack.enter_context(FastPaths(may_round=True))
            if watcher:
                watcher.watch()
                stack.enter_context(watcher)
            with contextlib.suppress(Stop):
                return self._streamed(batch)
        return None
