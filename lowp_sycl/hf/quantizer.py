"""LowpConfig: transformers quantizes a model as it loads it."""

from __future__ import annotations

import copy
import json
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from lowp_sycl._extras import require
from lowp_sycl.errors import LowpValueError
from lowp_sycl.hf import interop
from lowp_sycl.hf.compressed_tensors import check_floats
from lowp_sycl.models.resident import LaterMappings
from lowp_sycl.models.safetensors.file import OWN_MODEL, open_safetensors
from lowp_sycl.models.statistics import Statistics
from lowp_sycl.nn.conversion import ModelPlan, Request
from lowp_sycl.nn.origin import note_origin
from lowp_sycl.nn.state import cannot_save
from lowp_sycl.nn.weight import QuantizedWeight, codes_of

METHOD = "lowp_sycl"
#: How often a model's files are released as it loads. Each time walks all of the process's memory.
_RELEASES = 32
#: Linux can map a file in pieces of 2 MiB. A tensor of fewer elements than this is copied out of
#: its file, so that it does not keep a whole piece in memory.
_FEWEST_MAPPED = 1 << 18
#: The copying itself maps those pieces, so it goes in so many rounds, with a release after each.
_COPY_ROUNDS = 4

# Without transformers the classes still exist, for `from lowp_sycl.nn import *`.
try:
    _registry = require("transformers.quantizers.auto")
    _Config: Any = require("transformers.utils.quantization_config").QuantizationConfigMixin
    _Quantizer: Any = require("transformers.quantizers").HfQuantizer
except ImportError:
    _registry, _Config, _Quantizer = None, object, object


class LowpConfig(_Config):
    """Has transformers quantize each weight as it loads, so that the float model is never held.

        AutoModelForCausalLM.from_pretrained(name, quantization_config=nn.LowpConfig("q4_k"))

    The arguments, and the model that results, are those of nn.quantize_model.
    """

    def __init__(
        self,
        format: str,
        *,
        skip: Iterable[str] | str = (),
        formats: Mapping[str, str] | None = None,
        calibration: Statistics | None = None,
        **options: Any,
    ) -> None:
        require("transformers", interop.OLDEST)
        options.pop("quant_method", None)
        self.quant_method, self.format, self.options = METHOD, format, options
        self.skip = list(skip) if isinstance(skip, Iterable) and not isinstance(skip, str) else skip
        self.formats, self.calibration = formats, calibration
        # A bad argument is an error here, before anything is downloaded.
        self.request()

    def request(self) -> Request:
        return Request(self.format, self.skip, self.formats, self.calibration, self.options)

    def to_dict(self) -> dict[str, Any]:
        """Its arguments. Those that JSON cannot hold, such as statistics, are only described."""
        content = {key: value for key, value in vars(self).items() if key != "options"}
        return dict(json.loads(json.dumps(content | self.options, default=repr)))

    def __deepcopy__(self, memo: dict[int, Any]) -> LowpConfig:
        """transformers copies it several times, and statistics can be larger than the model."""
        copied = copy.copy(self)
        memo[id(self.calibration)] = self.calibration
        copied.__dict__ = copy.deepcopy(self.__dict__, memo)
        return copied


class _Loading:
    """Quantizes a model's weights as they arrive. Those that have to wait for the end stay in
    floats until then: tied ones, which a checkpoint may untie, and those that it lacks."""

    def __init__(self, model: Any, request: Request, files: list[Path]) -> None:
        interop.tie(model)
        self.folder = files[0].parent if files else None
        self._request, self._plan = request, ModelPlan(model, request)
        self._mappings, self._unreleased, self._size = LaterMappings(files), 0, 0
        #: The weights that are still to come, by name, each with those that share its scale.
        self.awaited: dict[str, tuple[str, ...]] = {}
        #: The bytes that each weight will take for an element.
        self.element_sizes: dict[str, float] = {}
        for name, step in self._plan.steps.items():
            assert step.target
            size = step.target.nbytes(step.tensor.shape, step.tensor.type) / step.tensor.size
            self.element_sizes |= {place.name: size for place in self._plan.places[name]}
            self._size += step.tensor.size
        for names in self._plan.sets:
            places = [place for name in names for place in self._plan.places[name]]
            # A weight with a type of its own would arrive in the model's.
            is_usual = all(place.held.dtype == model.config.dtype for place in places)
            if len(places) == len(names) and is_usual:
                self.awaited |= dict.fromkeys(names, names)
        self._done: dict[str, str] = {}

    def take(self, name: str, values: torch.Tensor) -> torch.Tensor:
        names = self.awaited.pop(name, None)
        if not names or values.shape != (place := self._plan.places[name][0]).held.shape:
            return values
        setattr(place.module, place.attribute, torch.nn.Parameter(values))
        if not any(self._plan.places[other][0].held.is_meta for other in names):
            self._plan.install(self._plan.quantized(names))
            for other in names:
                interop.mark_loaded(self._plan.places[other][0].held)
                self._done[other] = self._plan.steps[other].type
        self._unreleased += values.numel()
        if self._unreleased * _RELEASES >= self._size:
            self._mappings.release()
            self._unreleased = 0
        return place.held

    def finish(self, model: Any) -> None:
        """The plan is made again, since only now are the ties and the types certain."""
        plan = ModelPlan(model, self._request, self._done)
        for name, format in self._done.items():
            is_as_planned = name in plan.steps and plan.steps[name].type == format
            if not (is_as_planned and codes_of(plan.places[name][0].held)):
                raise LowpValueError(
                    f"transformers changed {name}, or its ties, after it was quantized; load this "
                    "model in floats, and call nn.quantize_model"
                )
        tensors = (x for x in (*model.parameters(), *model.buffers()) if not codes_of(x))
        small = [x for x in tensors if x.is_cpu and x.numel() < _FEWEST_MAPPED]
        for first in range(_COPY_ROUNDS):
            for x in small[first::_COPY_ROUNDS]:
                x.data = x.data.clone()
            self._mappings.release()
        plan.finish("LowpConfig")
        self._mappings.release()


class LowpQuantizer(_Quantizer):
    """transformers' side of LowpConfig. Once the model is loaded, it only guards its saving."""

    is_trainable = is_compileable = True
    _loading: _Loading | None = None

    def __init__(self, quantization_config: Any, **_: Any) -> None:
        super().__init__(quantization_config, pre_quantized=False)

    def validate_environment(self, *_: Any, device_map: Any = None, **others: Any) -> None:
        devices = set(map(str, device_map.values())) if isinstance(device_map, dict) else set()
        if len(devices) > 1 or devices & {"disk", "meta"}:
            raise LowpValueError(
                f"LowpConfig loads a model into the memory of one device, but device_map comes to "
                f"{', '.join(sorted(devices))}; give one, such as device_map='cpu'. "
                "accelerate.dispatch_model can spread the model afterwards"
            )

    def update_attn_implementation(self, config: Any) -> Any:
        """This is the only call before transformers looks for files of its own kinds."""
        if config.name_or_path and (Path(config.name_or_path) / OWN_MODEL).exists():
            raise LowpValueError(
                f"{config.name_or_path} is from nn.save_pretrained; load it with nn.from_pretrained"
            )
        return config

    def _process_model_before_weight_loading(self, model: Any, **loading: Any) -> None:
        files = [Path(file) for file in loading.get("checkpoint_files") or ()]
        for file in files:
            check_floats(
                file.parent, open_safetensors(file) if file.match("*.safetensors") else None
            )
        self._loading = _Loading(model, self.quantization_config.request(), files)

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        """transformers asks again about one that came in the wrong shape, and only after a "no"
        does it report that."""
        return self._loading is not None and param_name in self._loading.awaited

    def param_element_size(self, model: Any, param_name: str, param: torch.Tensor) -> float:
        sizes = self._loading.element_sizes if self._loading else {}
        return float(sizes.get(param_name) or param.element_size())

    def get_quantize_ops(self) -> interop.LoadingStep:
        assert self._loading
        return interop.LoadingStep(self._loading.take)

    def postprocess_model(self, model: Any, **_: Any) -> Any:
        """The model becomes as nn.quantize_model leaves it. With transformers' marks of a quantized
        model, it would refuse `.half()`, and its config would describe files that do not exist."""
        loading, self._loading = self._loading, None
        assert loading
        loading.finish(model)
        self.remove_quantization_config(model)
        note_origin(model, loading.folder)
        guard_saving(model)
        return model

    def _dequantize(self, model: Any, dtype: Any = None) -> Any:
        """For `model.dequantize()`."""
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*now holds floats")
            for weight in model.parameters():
                if isinstance(weight, QuantizedWeight):
                    weight.data = weight.dequantize()
        return model.to(dtype)

    def is_serializable(self) -> bool:
        """Otherwise transformers raises an error of its own, which names no remedy."""
        return True

    def get_state_dict_and_metadata(self, model: Any) -> tuple[None, dict[str, str]]:
        is_quantized = any(isinstance(x, QuantizedWeight) for x in model.parameters())
        if is_quantized and not interop.has_adapter(model):
            raise cannot_save("transformers")
        return None, {}


def guard_saving(model: Any) -> None:
    """The model's own `save_pretrained` then fails before it has overwritten a folder's config."""
    model.hf_quantizer = LowpQuantizer(_Config(METHOD))


if hasattr(_registry, "register_quantizer"):
    _registry.register_quantization_config(METHOD)(LowpConfig)
    _registry.register_quantizer(METHOD)(LowpQuantizer)
