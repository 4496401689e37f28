"""Finds each of a model's tensors in a GGUF, and undoes what llama.cpp's converter did to it.

Only whole rows move, so a quantized matrix keeps its blocks.
"""

from __future__ import annotations

import functools
import re
from typing import Any

import torch

from lowp_sycl._extras import require
from lowp_sycl._text import listed
from lowp_sycl.hf.gguf.families import Family
from lowp_sycl.hf.gguf.keys import quoted
from lowp_sycl.hf.gguf.settings import Settings
from lowp_sycl.hf.sources import Source, as_floats
from lowp_sycl.models.load import HostTensors
from lowp_sycl.models.rules.modules import Place, tied_places
from lowp_sycl.nn.packed import SHARED, packed, parsed, unpacked
from lowp_sycl.nn.stacking import stacked
from lowp_sycl.quant.quantized import Quantized
from lowp_sycl.runtime.devices import host_queue

#: By the end of a name in the model: a layer's tensors that the gguf package names otherwise.
_NAMES = {
    "experts.gate_up_proj": "ffn_gate_up_exps.weight",
    "experts.gate_up_proj_bias": "ffn_gate_up_exps.bias",
    "experts.down_proj_bias": "ffn_down_exps.bias",
    "mlp.e_score_correction_bias": "exp_probs_b.bias",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
}
#: transformers has one switch for several of these, and a file may have only some.
_OPTIONAL_BIAS = re.compile(r"blk\.\d+\.((attn_(q|k|v|output)|ffn_(gate|up|down))\.bias)")


def _rows(x: Any, order: torch.Tensor, axis: int = 0) -> Any:
    """The rows of a matrix, or of each in a stack, in another order."""
    if not isinstance(x, Quantized):
        return x.index_select(axis, order)
    description, bits = packed(x)
    fields = zip(parsed(description)[1], bits, strict=True)
    return unpacked(
        description, [b if k in SHARED else b.index_select(axis, order) for k, b in fields]
    )


class Weights:
    """The file must have a tensor for each of the model's, and no other."""

    def __init__(self, model: Any, settings: Settings, family: Family) -> None:
        self._config, self._settings, self._family = model.config, settings, family
        self._tensors = HostTensors(settings.file, host_queue())
        #: By the name in the model.
        self.found: dict[str, Source] = {}
        #: The model's tensors whose blocks had to be decoded.
        self.decoded: list[str] = []
        gguf = require("gguf")
        architecture = {name: k for k, name in gguf.MODEL_ARCH_NAMES.items()}[settings.prefix[:-1]]
        self._names = gguf.get_tensor_name_map(architecture, settings.layers)
        unused, missing = set(settings.weights), []
        for place, *_ in tied_places(model):
            if not place.is_stored:
                continue
            name = self._name(place.name, model.base_model_prefix)
            bias = _OPTIONAL_BIAS.fullmatch(name)
            if parts := self._parts(name):
                self.found[place.name] = functools.partial(self._value, place, name, parts)
                unused -= {*parts}
            elif bias and not settings.has(bias[1]):
                self.found[place.name] = functools.partial(torch.zeros, place.held.shape)
            else:
                missing.append(name)
        if model.get_output_embeddings() is None:
            unused.discard("output.weight")
        kind = type(model).__name__
        if unused:
            raise settings.error(
                f"{kind} has no place for {listed([*map(quoted, sorted(unused))])}"
            )
        if missing:
            raise settings.error(f"{kind} needs {listed(missing)}, which the file lacks")

    def _name(self, name: str, prefix: str) -> str:
        """llama.cpp's name for a tensor of the model, or else the model's."""
        if name == "lm_head.weight":
            return "output.weight"
        layer = re.search(r"layers\.(\d+)\.(?:.*\.)?(\w+\.\w+)$", name)
        if layer and layer[2] in _NAMES:
            return f"blk.{layer[1]}.{_NAMES[layer[2]]}"
        for known in name, f"{prefix}.{name}", name.removeprefix(f"{prefix}."):
            if found := self._names.get_name(known, (".weight", ".bias")):
                is_bare = found in self._tensors or found.endswith((".weight", ".bias"))
                return str(found) if is_bare else f"{found}.weight"
        return name

    def _parts(self, name: str) -> list[str]:
        """The file's tensors that hold it. Either may fuse what the other splits."""
        choices = (
            [name],
            [re.sub(r"attn_[qkv]\.", "attn_qkv.", name)],
            [name.replace("gate_up", part) for part in ("gate", "up")],
        )
        return next((names for names in choices if self._settings.weights >= {*names}), [])

    def _read(self, name: str) -> Any:
        x = self._tensors[name]
        return x if isinstance(x, Quantized) else as_floats(x)

    def _value(self, place: Place, name: str, parts: list[str]) -> Any:
        """As a `Source` gives it."""
        shape, x = place.held.shape, self._read(parts[0])
        if len(parts) > 1:
            x = self._gate_and_up(place, x, self._read(parts[1]))
        elif parts != [name]:
            x = self._share_of_qkv(x, name)
        is_turned = place.is_transposed and place.is_for_products
        rows = shape[-1] if is_turned else shape[0]
        if x.shape[:1] == (rows,) and (order := self._order(name, rows)) is not None:
            x = _rows(x, order)
        if self._family.offsets_norms and name.endswith("norm.weight"):
            return as_floats(x).float() - 1
        if name.endswith(".ssm_a"):
            return as_floats(x).float().neg().log()
        if isinstance(place.module, torch.nn.Conv1d) and x.ndim == 2:
            return as_floats(x).unsqueeze(1)
        return x.mT if is_turned and x.ndim > 1 and not isinstance(x, Quantized) else x

    def _order(self, name: str, rows: int) -> torch.Tensor | None:
        """For each of the model's rows, the file's."""
        config, order = self._config, torch.arange(rows)
        if self._family.pairs_rows and re.search(r"attn_[qk]\.", name):
            return order.view(-1, config.head_dim // 2, 2).mT.flatten()
        if self._family.sorts_qkv and "attn_qkv" in name:
            groups = getattr(config, "num_kv_heads", config.num_attention_heads)
            shared = (rows - config.hidden_size) // 2
            parts = order.split([config.hidden_size, shared, shared])
            return torch.cat([part.view(groups, -1) for part in parts], 1).flatten()
        return None

    def _share_of_qkv(self, x: Any, name: str) -> Any:
        heads, shared = self._config.num_attention_heads, self._config.num_key_value_heads
        size = x.shape[0] // (heads + 2 * shared)
        bounds = [0, size * heads, size * (heads + shared), x.shape[0]]
        index = "qkv".index(name.split(".")[2][-1])
        return x[bounds[index] : bounds[index + 1]]

    def _gate_and_up(self, place: Place, gate: Any, up: Any) -> Any:
        """Each expert's rows of `gate` and then those of `up`. In gpt-oss they alternate."""
        if gate.shape != up.shape or gate.ndim != place.held.ndim:
            raise self._settings.error(f"the two halves of {place.name} do not have its shape")
        joined: Any = None
        if all(isinstance(x, Quantized) for x in (gate, up)):
            joined = stacked([[gate[k], up[k]] for k in range(gate.shape[0])])
        if joined is None:
            self.decoded += [place.name] * any(isinstance(x, Quantized) for x in (gate, up))
            joined = torch.cat([as_floats(gate).float(), as_floats(up).float()], 1)
        if self._config.model_type != "gpt_oss":
            return joined
        return _rows(joined, torch.arange(joined.shape[1]).view(2, -1).T.flatten(), 1)
