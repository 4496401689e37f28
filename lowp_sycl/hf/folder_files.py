"""Which files in a Hugging Face model's folder are the model's own. All others are the user's."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any

from lowp_sycl.errors import LowpValueError
from lowp_sycl.hf import skeleton
from lowp_sycl.models.safetensors.checkpoint import CONFIG
from lowp_sycl.models.safetensors.file import read_json

ADAPTER_CONFIG, MODULES = "adapter_config.json", "modules.json"
#: The model card and the terms of use.
DOCUMENT = re.compile(
    r"""
      readme\.md
    | ( (model[-_])?licen[cs]e | notice | copying | use_policy
      | licen[cs]e[-_.](model|code|weights|mit|apache|llama\d?|gemma|qwen|deepseek)
      )(\.md|\.txt)?
    """,
    re.VERBOSE | re.IGNORECASE,
)
#: The files of a tokenizer or a processor.
TOKENIZER = re.compile(
    r"""
      ((audio_)?tokenizer|processor|(video_)?preprocessor)_config\.json
    | chat_template\.(jinja|json)
    | (tokenizer(\.[\d.]+)?|special_tokens_map|added_tokens|tekken|normalizer|emoji)\.json
    | ((entity_|target_)?vocab(-src|-tgt)?|word_shape|word_pronunciation|byte_maps|alphabet)\.json
    | (vocab|merges|dict)\.txt | bpe\.codes | prophetnet\.tokenizer | .*\.(spm|tiktoken)
    | (tokenizer|tiktoken|spiece|sentencepiece(\.bpe)?|spm(_char)?)\.model(\.v\w+)?
    | speaker_embeddings_path\.json
    """,
    re.VERBOSE,
)
#: What transformers, vLLM and sentence-transformers load beside the config and the weights.
NEEDED = re.compile(
    TOKENIZER.pattern
    + r"""
    | (generation|sentence_\w+)_config\.json
    | (.*[-_.])?mtp([-_.].*)?\.safetensors   # multi-token prediction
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
#: transformers needs the file of each such line, even of one that never runs.
_IMPORT = re.compile(r"(?m)^\s*from\s+\.(\w+)\s+import")
#: Where a tokenizer's class declares its files.
_VOCABULARY = re.compile(r"(?i)\bvocab_files_names\b[^=\n]*=\s*(\{[^}]*|dict\([^)]*)")


def content_of(path: Path, kind: type = dict) -> Any:
    """Of a JSON file. It is empty if the file is missing, or holds anything but a `kind`."""
    try:
        content = read_json(path)
    except (LowpValueError, OSError):
        return kind()
    return content if isinstance(content, kind) else kind()


def visible(folder: Path, pattern: str = "*") -> list[Path]:
    return sorted(path for path in folder.glob(pattern) if not path.name.startswith("."))


def _modules(folder: Path) -> list[dict[str, Any]]:
    """Those of sentence-transformers."""
    return [module for module in content_of(folder / MODULES, list) if isinstance(module, dict)]


def code_in(folder: Path) -> dict[Path, str]:
    """The text of the Python files whose classes the configs name as "FILE.CLASS", and of those
    that they import. The code is only searched, and never run."""
    others = (path for path in visible(folder, "*config.json") if NEEDED.fullmatch(path.name))
    configs = map(content_of, (folder / CONFIG, *others))
    references = [own.get(key) for own in configs for key in ("auto_map", "custom_pipelines")]
    references += [module.get("type") for module in _modules(folder)]
    stems, found = re.findall(r"(?:'|--)(\w+)\.\w+'", repr(references)), {}
    for stem in stems:
        if (path := folder / f"{stem}.py") not in found and os.path.isfile(path):
            found[path] = path.read_text(errors="replace")
            stems += _IMPORT.findall(found[path])
    return found


def _vocabularies(code: dict[Path, str]) -> list[str]:
    """The names of the files that the code's tokenizers declare."""
    declarations = " ".join(_VOCABULARY.findall("\n".join(code.values())))
    return re.findall(r"""["']([\w.-]+)["']""", declarations)


def companions_in(folder: Path) -> list[Path]:
    """The model's own files, other than its config and its weights."""
    entries, modules, code = visible(folder), _modules(folder), code_in(folder)
    declared = [*skeleton.extra_files(content_of(folder / CONFIG)), *_vocabularies(code)]
    found = set(code) | {
        path
        for path in filter(Path.is_file, entries)
        if NEEDED.fullmatch(path.name) or DOCUMENT.fullmatch(path.name) or path.name in declared
    }
    found = {path for path in found if not WEIGHTS.fullmatch(path.name)}
    for part in filter(Path.is_dir, entries):
        if _SUBFOLDER.fullmatch(part.name) or any(m.get("path") == part.name for m in modules):
            for path in filter(Path.is_file, visible(part, "**/*")):
                name = path.relative_to(folder).as_posix()
                if NEEDED.fullmatch(path.name) or _IN_SUBFOLDER.fullmatch(name):
                    found.add(path)
    return sorted(found)


def tokenizer_in(folder: Path) -> list[Path]:
    """Those of `companions_in` that make its tokenizer or processor, with the folder's code."""
    code = code_in(folder)
    declared = _vocabularies(code)
    tops = {path: path.relative_to(folder).parts[0] for path in companions_in(folder)}
    found = [
        path
        for path, top in tops.items()
        if TOKENIZER.fullmatch(top) or _SUBFOLDER.fullmatch(top) or top in declared
    ]
    return [*found, *code] if found else []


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
