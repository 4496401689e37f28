"""The parts of a config that families share, each read as llama.cpp reads it."""

from __future__ import annotations

import math
import re
from typing import Any

from lowp_sycl.hf.gguf.keys import REQUIRED, Keys
from lowp_sycl.hf.sources import as_floats
from lowp_sycl.models.gguf.file import GgufModel
from lowp_sycl.models.load import HostTensors
from lowp_sycl.runtime.devices import host_queue

Config = dict[str, Any]
RMS_EPS, LAYER_EPS = "attention.layer_norm_rms_epsilon", "attention.layer_norm_epsilon"
SLIDING, FULL = "sliding_attention", "full_attention"


class Settings(Keys):
    """A model's own keys, and those of its tensors that are settings and not weights."""

    def __init__(self, file: GgufModel, architecture: str) -> None:
        super().__init__(file, f"{architecture}.")
        #: The names of the tensors that are left for the model.
        self.weights = set(file.tensors)
        self.layers = self.positive("block_count")
        stored = {name.split(".")[1] for name in self.weights if name.startswith("blk.")}
        if self.layers != len(stored):
            raise self.refusal("block_count", f"but the file has tensors for {len(stored)} layers")
        if "token_embd.weight" not in self.weights:
            raise self.error("the tensor token_embd.weight is missing")
        self.vocabulary, self.width = (1, 1, *file.tensors["token_embd.weight"].shape)[-2:]
        self.context = self.positive("context_length")
        self.expect("embedding_length", self.width)
        self.expect("attention.causal", True)
        # Converters copy these from the original, and llama.cpp predicts the same without them.
        self.ignore("vocab_size", "pooling_type", "tensor_data_layout", "use_parallel_residual")
        # A family reads one of the two, and some files have both.
        self.ignore(RMS_EPS, LAYER_EPS)
        # A count or a width of 0 says that there are no such experts.
        self.unread -= {k for k in self.unread if ".expert_" in k and file.header.value(k) == 0}

    def has(self, pattern: str) -> bool:
        """Whether some layer has a tensor of such a name."""
        return any(re.fullmatch(rf"blk\.\d+\.{pattern}", name) for name in self.weights)

    def factors(self, name: str, count: int) -> list[float] | None:
        """The numbers in a tensor that divide the rotary frequencies."""
        if (name := f"{name}.weight") not in self.weights:
            return None
        self.weights.remove(name)
        values = as_floats(HostTensors(self.file, host_queue())[name]).float()
        if values.shape != (count,) or not (values > 0).all():
            raise self.error(f"the tensor {name} must hold {count} positive numbers")
        return list(values.tolist())

    def head_size(self, suffix: str = "", is_free: bool = True) -> int:
        """Unless it `is_free`, transformers derives it from the width."""
        usual = self.width // self.positive("attention.head_count")
        size = self.positive(f"attention.key_length{suffix}", usual) if is_free else usual
        for part in "key", "value":
            self.expect(f"attention.{part}_length{suffix}", size)
        return int(size)

    def heads(self) -> Config:
        heads = self.positive("attention.head_count")
        shared = self.positive("attention.head_count_kv", heads)
        if heads % shared:
            raise self.refusal("attention.head_count_kv", f"which does not divide {heads} heads")
        return {"num_attention_heads": heads, "num_key_value_heads": shared}

    def decoder(self, eps: str = "rms_norm_eps", key: str = RMS_EPS, **rope: Any) -> Config:
        """Of a model like Llama. `eps` is transformers' name for `key`."""
        return {
            **self.heads(),
            "head_dim": (size := self.head_size()),
            "intermediate_size": self.positive("feed_forward_length"),
            eps: self.get(key, float),
            "rope_parameters": self.rope(size, **rope),
        }

    def experts(self, size: Any = REQUIRED) -> Config:
        """`size` is the width of an expert in a file that does not state it."""
        count, used = self.positive("expert_count"), self.positive("expert_used_count")
        if used > count:
            raise self.refusal("expert_used_count", f"but there are {count} experts")
        size = self.positive("expert_feed_forward_length", size)
        return {"num_experts": count, "num_experts_per_tok": used, "moe_intermediate_size": size}

    def window(self, period: int, default: Any = REQUIRED) -> Config:
        """The last layer of each `period` sees the whole context, unless the file lists them."""
        key = "attention.sliding_window_pattern"
        pattern = self.file.header.value(self.prefix + key)
        if isinstance(pattern, list) and len(pattern) == self.layers:
            slides = self.each(key, bool)
        else:
            period = self.positive(key, period)
            slides = [(layer + 1) % period for layer in range(self.layers)]
        size = self.get("attention.sliding_window", int, default)
        kinds = [SLIDING if size > 0 and x else FULL for x in slides]
        return {"sliding_window": size if size > 0 else self.context, "layer_types": kinds}

    def rope(self, head_size: int, partial: bool = False, longrope: bool = False) -> Config:
        """With `partial`, transformers can rotate a part of each head in this family. With
        `longrope`, it has no other kind of scaling."""
        count = self.positive("rope.dimension_count", head_size)
        if count % 2 or count > head_size or (count < head_size and not partial):
            raise self.refusal("rope.dimension_count", f"but a head has {head_size} elements")
        rope = {"rope_type": "default", "rope_theta": self.positive("rope.freq_base", 1e4, float)}
        if partial:
            # transformers multiplies, and rounds down.
            share = count / head_size
            is_exact = int(share * head_size) == count
            rope["partial_rotary_factor"] = share if is_exact else math.nextafter(share, 1)
        return rope | self._scaling(count // 2, longrope)

    def _scaling(self, pairs: int, only_longrope: bool) -> Config:
        kind = self.get("rope.scaling.type", str, "linear")
        factor = self.get("rope.scale_linear", float, 1.0)
        factor = self.get("rope.scaling.factor", float, factor) or 1.0
        factor = 1.0 if kind == "none" else factor
        gain = self.positive("rope.scaling.attn_factor", 1.0, float)
        original = self.get("rope.scaling.original_context_length", int, 0) or self.context
        # llama.cpp reads neither, and derives YaRN's own gain from the factor.
        self.ignore("rope.scaling.finetuned", "rope.scaling.yarn_attn_factor")
        for key, usual in ("beta_fast", 32), ("beta_slow", 1), ("ext_factor", 1):
            self.expect(f"rope.scaling.yarn_{key}", usual)
        if kind not in ("none", "linear", "yarn", "longrope") or (kind == "yarn" and only_longrope):
            raise self.refusal("rope.scaling.type")
        if factor <= 0:
            raise self.refusal("rope.scaling.factor", "but it must be positive")
        scaled = {"original_max_position_embeddings": original, "factor": factor}
        if kind == "yarn":
            gain *= 1 + 0.1 * math.log(max(factor, 1))
            return {**scaled, "rope_type": "yarn", "attention_factor": gain}
        short = long = self.factors("rope_freqs", pairs)
        if not short and (kind == "longrope" or only_longrope):
            short, long = (self.factors(f"rope_factors_{k}", pairs) for k in ("short", "long"))
        if not short and not long and gain == 1 and (factor == 1 or not only_longrope):
            return {} if factor == 1 else {"rope_type": "linear", "factor": factor}
        # LongRoPE takes a divisor for each frequency, so it holds Llama 3's exactly too.
        return scaled | {
            "rope_type": "longrope",
            "factor": max(self.context / original, 1.0),
            "attention_factor": gain,
            "short_factor": [factor * x for x in short or [1] * pairs],
            "long_factor": [factor * x for x in long or [1] * pairs],
        }
