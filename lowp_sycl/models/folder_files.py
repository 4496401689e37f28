"""Which files in a Hugging Face model's folder are the model's own. All others are the user's."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

from lowp_sycl.errors import LowpValueError
from lowp_sycl.models import skeleton
from lowp_sycl.models.safetensors.checkpoint import CONFIG
from lowp_sycl.models.safetensors.file import read_json

ADAPTER_CONFIG, MODULES = "adapter_config.json", "modules.json"
#: The model card and the terms of use.
DOCUMENT = re.compile(
    r"(?i)readme\.md|((model[-_])?licen[cs]e([-_.]\w+)?|notice|copying|use_policy)(\.md|\.txt)?"
)
#: What transformers, vLLM and sentence-transformers load beside the config and the weights.
NEEDED = re.compile(
    r"""
      (generation|(audio_)?tokenizer|processor|(video_)?preprocessor|sentence_\w+)_config\.json
    | chat_template\.(jinja|json) | (.*[-_.])?mtp([-_.].*)?\.safetensors   # multi-token prediction
    # Tokenizers
    | (tokenizer(\.[\d.]+)?|special_tokens_map|added_tokens|tekken|normalizer|emoji)\.json
    | ((entity_|target_)?vocab(-src|-tgt)?|word_shape|word_pronunciation|byte_maps|alphabet)\.json
    | (vocab|merges|dict)\.txt | bpe\.codes | prophetnet\.tokenizer | .*\.(spm|tiktoken)
    | (tokenizer|tiktoken|spiece|sentencepiece(\.bpe)?|spm(_char)?)\.model(\.v\w+)?
    | speaker_embeddings_path\.json
    # sentence-transformers and SetFit
    | (modules|config_sentence_transformers|config_setfit)\.json | model_head\.pkl
    """,
    re.VERBOSE,
)
#: The weights in any framework's form, and the files that describe them.
WEIGHTS = re.compile(
    r"""
      ((pytorch_|tf_|flax_|diffusion_pytorch_)?model|consolidated|lowp_sycl)
      (\.(fp16|bf16|fp32))?(-\d+-of-\d+)?\.(safetensors|bin|h5|msgpack)(\.index\.json)?
    | (config|quantize_config|quant_config|hf_quant_config)\.json
    """,
    re.VERBOSE,
)
_SUBFOLDER = re.compile(
    r"additional_chat_templates|language_model|speaker_embeddings"
    r"|(qformer|decoder|alignment|instruct|protein|char|bpe|wp)_tokenizer"
)
_IN_SUBFOLDER = re.compile(
    r"""
      additional_chat_templates/.*\.jinja | speaker_embeddings/.*\.npy
    | language_model/(attrs\.json|unigrams\.txt|.*\.(arpa|bin))
    | .*/(\w+_)?config\.json | .*/(model\.safetensors|pytorch_model\.bin)
    """,
    re.VERBOSE,
)
_IMPORT = re.compile(r"(?m)^\s*from \.(?: import \(?([\w, ]+)|(\w+))")


def content_of(path: Path, kind: type = dict) -> Any:
    """Of a JSON file. It is empty if the file is missing, or holds anything but a `kind`."""
    try:
        content = read_json(path)
    except (LowpValueError, OSError):
        return kind()
    return content if isinstance(content, kind) else kind()


def visible(folder: Path, pattern: str = "*") -> list[Path]:
    return sorted(path for path in folder.glob(pattern) if not path.name.startswith("."))


def _code(files: list[Path], references: str) -> set[Path]:
    """The Python files whose classes `references` names as "FILE.CLASS", and all that those import
    or name. The code is only searched, and never run."""
    stems = re.findall(r"(?:'|--)(\w+)\.\w+'", references)
    found = {path for path in files if path.suffix == ".py" and path.stem in stems}
    unread = list(found)
    while unread:
        text = unread.pop().read_text(errors="replace")
        names = set(re.findall(r"""["']([\w.-]+\.\w+)["']""", text))
        for imported in _IMPORT.findall(text):
            names |= {f"{name}.py" for name in re.findall(r"\w+", " ".join(imported))}
        new = {path for path in files if path.name in names} - found
        found |= new
        unread += [path for path in new if path.suffix == ".py"]
    return found


def companions_in(folder: Path) -> list[Path]:
    """The model's own files, other than its config and its weights."""
    entries, config = visible(folder), content_of(folder / CONFIG)
    files = [path for path in entries if path.is_file()]
    modules = [module for module in content_of(folder / MODULES, list) if isinstance(module, dict)]
    declared = skeleton.extra_files(config)
    found = {
        path
        for path in files
        if NEEDED.fullmatch(path.name) or DOCUMENT.fullmatch(path.name) or path.name in declared
    }
    configs = [config, *(content_of(path) for path in found if path.name.endswith("config.json"))]
    references = [own.get(key) for own in configs for key in ("auto_map", "custom_pipelines")]
    classes = [str(module.get("type")) for module in modules]
    found |= _code(files, repr([references, classes]))
    found = {path for path in found if not WEIGHTS.fullmatch(path.name)}
    for part in filter(Path.is_dir, entries):
        if _SUBFOLDER.fullmatch(part.name) or any(m.get("path") == part.name for m in modules):
            for path in filter(Path.is_file, visible(part, "**/*")):
                name = path.relative_to(folder).as_posix()
                if NEEDED.fullmatch(path.name) or _IN_SUBFOLDER.fullmatch(name):
                    found.add(path)
    return sorted(found)


def weights_in(folder: Path) -> list[Path]:
    """The files of the model's weights, with its config."""
    shards = content_of(folder / "model.safetensors.index.json").get("weight_map")
    listed = set(map(str, shards.values())) if isinstance(shards, dict) else set()
    # This is the config of Mistral's consolidated weights.
    listed |= {"params.json"} if visible(folder, "consolidated*.safetensors") else set()
    found = (p for p in visible(folder) if WEIGHTS.fullmatch(p.name) or p.name in listed)
    return [path for path in found if not path.is_dir()]


def files_of_model(folder: Path) -> list[Path]:
    return [*weights_in(folder), *companions_in(folder)]
