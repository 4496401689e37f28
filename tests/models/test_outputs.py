"""What travels to an output, what it keeps, who may read it, and when it is on the disk."""

import json
import os
import re
import stat
from pathlib import Path

import pytest
import torch
import transformers
from checkpoints import save_with_tokenizer, tiny_llama, write_f16, write_text
from model_files import lowp, refusal, write_gguf
from model_files import tiny_llama as gguf_tensors
from safetensors.torch import save_file

import lowp_sycl as lp
from lowp_sycl import nn


@pytest.fixture
def folder(tmp_path):
    tiny_llama().save_pretrained(tmp_path / "in")
    for name in "README.md", "tokenizer.json":
        (tmp_path / "in" / name).write_text("theirs")
    return tmp_path / "in"


def names_in(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


def contents_of(folder):
    return {name: (folder / name).read_bytes() for name in names_in(folder)}


def put(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))


def add_to_config(folder, **keys):
    put(folder, {"config.json": json.loads((folder / "config.json").read_text()) | keys})


@pytest.fixture
def usual_umask():
    old = os.umask(0o022)
    yield
    os.umask(old)


@pytest.fixture
def calibratable(tmp_path):
    """A model's folder and a text for it."""
    save_with_tokenizer(tiny_llama(max_position_embeddings=32), tmp_path / "in")
    write_text(tmp_path / "text.txt", 64)
    for path in (tmp_path / "in").iterdir():
        path.chmod(0o644)
    return tmp_path / "in", tmp_path / "text.txt"


def test_the_users_files_stay_behind_and_are_named(folder, tmp_path, capsys):
    own = {"LICENSE": "", "spiece.model": "", "additional_chat_templates/tools.jinja": ""}
    code = """
        from .layers import f
        VOCAB_FILES_NAMES = {"vocab_file": "table.dat"}
        open("chats.txt"), run("train.py")
        from . import secrets
    """
    own |= {"modeling_x.py": code, "layers.py": "from .modeling_x import g", "LICENSE-MODEL.md": ""}
    put(folder, own | {"table.dat": "", "qformer_tokenizer/vocab.txt": ""})
    add_to_config(folder, auto_map={"AutoModel": "org/name--modeling_x.X"})
    expected = names_in(folder)
    users = ["chats.txt", "train.py", "trainer_state.json", "run_config.json", "api_token.txt"]
    users += ["word2vec.model", "qformer_tokenizer/corpus.txt", "secrets.py"]
    users += ["license_keys.txt", "LICENSE_PLATES.txt"]
    put(folder, dict.fromkeys([*users, ".env", "runs/config.json"], "{}"))
    save_file({"0": torch.ones(2, 2)}, folder / "stats.safetensors")
    assert lowp("quantize", folder, tmp_path / "out", "int8") == 0
    assert names_in(tmp_path / "out") == expected
    notice = capsys.readouterr().err
    assert [name for name in (*users, "runs/", "stats.safetensors") if name not in notice] == []
    tiny_llama().save_pretrained(tmp_path / "other")
    assert lowp("quantize", tmp_path / "other", folder, "int8", "--force") == 0
    assert names_in(folder) >= set(users)


def test_data_never_travel_and_are_never_deleted(calibratable, tmp_path, capsys):
    (folder, text), out = calibratable, tmp_path / "out"
    expected = {*names_in(folder), "README.md"}
    put(folder, {"LICENSE.txt": text.read_text(), "dict.txt": "up_proj=keep"})
    (link := tmp_path / "link").symlink_to(folder / "LICENSE.txt")
    options = "--calibrate", link, "--tensor-type-file", folder / "dict.txt"
    assert lowp("quantize", folder, out, "int8", *options) == 0
    assert names_in(out) == expected and "not LICENSE.txt, dict.txt" in capsys.readouterr().err
    text = text.rename(out / "vocab.txt")
    line = refusal(capsys, "quantize", folder, out, "int8", "--force", "--calibrate", text)
    assert "vocab.txt is an input" in line and text.exists()


def test_a_path_stays_only_where_the_code_mentions_its_key(folder, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "py"))
    monkeypatch.syspath_prepend(tmp_path / "py")
    code = "import transformers\nfrom .parts import f\nclass X(transformers.LlamaForCausalLM): pass"
    put(folder, {"modeling_x.py": code, "parts.py": "f = lambda config: config.tower_dir"})
    paths = dict.fromkeys(["tower_dir", "data_dir", "dir"], str(tmp_path))
    add_to_config(folder, auto_map={"AutoModelForCausalLM": "modeling_x.X"}, **paths)
    assert lowp("quantize", folder, tmp_path / "out", "int8") == 0
    for source in tmp_path / "out", folder:
        model = transformers.AutoModelForCausalLM.from_pretrained(source, trust_remote_code=True)
        assert type(model).__name__ == "X"
    nn.save_pretrained(model, tmp_path / "saved")
    for name in "out", "saved":
        config = json.loads((tmp_path / name / "config.json").read_text())
        assert config.keys() & paths.keys() == {"tower_dir"}


def test_a_calibrated_gguf_names_no_earlier_importance_matrix(calibratable, tmp_path):
    (folder, text), key = calibratable, "quantize.imatrix.file"
    f16, old, new = write_f16(folder, tmp_path / "f16.gguf"), tmp_path / "old", tmp_path / "new"
    assert lowp("quantize", f16, old, "F16", "--override-kv", f"{key}=str:old.dat") == 0
    for options in (), ("--calibrate", text, "--original", folder):
        assert lowp("quantize", old, new, "Q8_0", "--force", *options) == 0
        assert (key in lp.load_gguf(new).metadata) == (not options)


def test_no_config_holds_a_path(folder, tmp_path):
    kept = {"id2label": {"0": "/m/09x0r"}, "teacher": {"_name_or_path": "org/name"}}
    paths = {"_name_or_path": "./secret/run", "data": ["/home/secret/a.txt"], "log_dir": "/secret"}
    kept |= {"paper": "https://example.org/a/b", "prefix": "say he/she/it", "split": r" \s\w"}
    paths |= {"uri": "file:///secret", "command": "train.py --data /home/secret/a.jsonl"}
    paths |= {"flags": ["--data=~/secret"], "windows": r"train.py C:\Users\secret"}
    add_to_config(folder, **kept, **paths, student={"_name_or_path": "runs/secret/step-5"})
    tokens = {"eos_token": "/a/b", "added_tokens_decoder": {"0": {"content": "/a/b"}}}
    paths = {"name_or_path": "/secret", "vocab_file": "C:\\Users\\secret\\vocab.txt"}
    put(folder, {"tokenizer_config.json": tokens | paths})
    out = tmp_path / "out"
    assert lowp("quantize", folder, out, "int8") == 0
    model = nn.from_pretrained(out)
    model.config.student = {"_name_or_path": "/home/secret"}
    nn.save_pretrained(model, saved := tmp_path / "saved")
    for written in out, saved:
        for content in contents_of(written).values():
            assert b"secret" not in content and bytes(tmp_path) not in content
        assert json.loads((written / "config.json").read_text()).items() >= kept.items()
    assert json.loads((out / "tokenizer_config.json").read_text()) == tokens


def test_a_config_that_names_its_weights(folder, tmp_path, capsys):
    add_to_config(folder, transformers_weights="own.safetensors")
    assert "names own.safetensors" in refusal(capsys, "quantize", folder, tmp_path / "out", "int8")
    (folder / "model.safetensors").rename(folder / "own.safetensors")
    assert lowp("quantize", folder, tmp_path / "out", "int8") == 0
    assert transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out").num_parameters()


def test_force_leaves_nothing_of_another_model(folder, tmp_path, capsys):
    tiny_llama().save_pretrained(other := tmp_path / "other", max_shard_size="100KB")
    put(other, dict.fromkeys(["chat_template.jinja", "added_tokens.json", "code.py"], "{}"))
    put(other, {"README.md": "old", "LICENSE": "old", "additional_chat_templates/a.jinja": ""})
    add_to_config(other, auto_map={"AutoModel": "code.Model"})
    out = tmp_path / "out"
    assert lowp("quantize", other, out, "int8") == 0
    put(
        out,
        {"pytorch_model.bin": "", "quantize_config.json": "{}", "modules.json": [{"path": "1"}]},
    )
    users = dict.fromkeys(
        ["notes.txt", "run.py", "model.gguf", "own.safetensors", "1/a.txt"], "mine"
    )
    put(out, users | {"1/config.json": "{}"})
    before, notices = names_in(out), []
    for options in ["--dry-run"], []:
        assert lowp("quantize", folder, out, "int8", "--force", *options) == 0
        notices += re.findall("--force deletes.*old model's (.*)", capsys.readouterr().err)
    assert [set(names.split(", ")) for names in notices] == [before - names_in(out)] * 2
    fresh = tmp_path / "fresh"
    assert lowp("quantize", folder, fresh, "int8") == 0
    put(fresh, users)
    assert contents_of(out) == contents_of(fresh)
    assert set(os.listdir(out)) == set(os.listdir(fresh))


@pytest.mark.parametrize("name", ["config.json", "vocab.txt", "adapter_config.json", "code.py"])
def test_force_loses_no_file_of_the_users(folder, tmp_path, capsys, name):
    out = tmp_path / "out"
    if name in ("adapter_config.json", "code.py"):
        assert lowp("quantize", folder, out, "int8") == 0
    put(folder, {"code.py": ""})
    add_to_config(folder, auto_map={"AutoModel": "code.Model"})
    put(out, {name: {"mine": 1}})
    before = contents_of(out)
    assert f"{name} is no part of" in refusal(capsys, "quantize", folder, out, "int8", "--force")
    assert contents_of(out) == before


def test_force_writes_through_no_link_to_a_folder(folder, tmp_path, capsys):
    out = tmp_path / "out"
    assert lowp("quantize", folder, out, "int8") == 0
    put(tmp_path, {"templates/mine.jinja": "mine"})
    (out / "additional_chat_templates").symlink_to(tmp_path / "templates")
    assert "move it away" in refusal(capsys, "quantize", folder, out, "int8", "--force")
    assert names_in(tmp_path / "templates") == {"mine.jinja"}


def test_no_output_replaces_an_input(calibratable, tmp_path, capsys):
    (folder, text), out, rules = calibratable, tmp_path / "out", tmp_path / "rules"
    put(tmp_path, {"rules": "nothing=f16", "in/README.md": "", "in/pytorch_model.bin": ""})
    gguf = write_f16(folder, tmp_path / "f16.gguf")
    assert lowp("quantize", folder, out, "int8") == 0
    before, options = contents_of(tmp_path), ["--force", "--tensor-type-file", rules]

    def fails(*arguments, text=text):
        return refusal(capsys, "quantize", *arguments, *options, "--calibrate", text)

    of_gguf = "Q8_0", "--original", folder
    for path in *folder.iterdir(), text, rules:
        assert "is the input" in fails(gguf, path, *of_gguf)
        assert "is the input" in fails(
            gguf, tmp_path / "q.gguf", *of_gguf, "--save-statistics", path
        )
        assert "is the input" in fails(folder, out, "int8", "--save-statistics", path)
    assert "is the output" in fails(folder, out, "int8", "--save-statistics", out / "config.json")
    assert "is an input" in fails(folder, out, "int8", text=out / "tokenizer.json")
    assert contents_of(tmp_path) == before


@pytest.mark.parametrize("private", ["", "a", "a/b", "a/b/in"])
def test_a_private_folder_above_the_input_counts(tmp_path, usual_umask, private):
    tiny_llama().save_pretrained(folder := tmp_path / "a/b/in")
    write_gguf(folder / "in.gguf", gguf_tensors())
    for path in folder.iterdir():
        path.chmod(0o644)
    (tmp_path / private).chmod(0o700)
    (tmp_path / "link").symlink_to(folder)
    put(tmp_path, {"old/notes.txt": "", "old.gguf": ""})
    for name in "new", "old":
        assert lowp("quantize", tmp_path / "link", tmp_path / name, "int8", "--force") == 0
        gguf = tmp_path / f"{name}.gguf"
        assert lowp("quantize", tmp_path / "link/in.gguf", gguf, "Q8_0", "--force") == 0
        for path in gguf, tmp_path / name / "model.safetensors", tmp_path / name / "config.json":
            assert mode_of(path) == (0o600 if private else 0o644)
    nn.save_pretrained(nn.from_pretrained(tmp_path / "link"), saved := tmp_path / "saved")
    assert set(map(mode_of, saved.iterdir())) == {0o600 if private else 0o644}
    assert mode_of(tmp_path / "new") == mode_of(saved) == (0o700 if private else 0o755)


def test_another_group_gains_nothing(tmp_path, usual_umask, monkeypatch):
    (source := write_gguf(tmp_path / "in.gguf", gguf_tensors())).chmod(0o640)
    assert lowp("quantize", source, tmp_path / "same.gguf", "Q8_0") == 0
    monkeypatch.setattr(os, "getegid", lambda: source.stat().st_gid + 1)
    assert lowp("quantize", source, tmp_path / "other.gguf", "Q8_0") == 0
    assert (mode_of(tmp_path / "same.gguf"), mode_of(tmp_path / "other.gguf")) == (0o640, 0o600)


def test_what_a_private_text_calibrates_is_private(usual_umask, calibratable, tmp_path):
    folder, text = calibratable
    text.chmod(0o600)
    (out := tmp_path / "out").mkdir()
    options = "--calibrate", text, "--save-statistics", tmp_path / "stats"
    assert lowp("quantize", folder, out, "int4:32", *options) == 0
    for path in out / "model.safetensors", tmp_path / "stats":
        assert mode_of(path) == 0o600
        assert bytes(tmp_path) not in path.read_bytes() and b"text.txt" not in path.read_bytes()


def test_force_keeps_a_document_that_the_user_has_edited(folder, tmp_path, capsys):
    out = tmp_path / "out"
    assert lowp("quantize", folder, out, "int8") == 0
    for name in "README.md", "tokenizer.json":
        (out / name).write_text("mine")
    assert lowp("quantize", folder, out, "int4:32", "--force") == 0
    assert "keeps its earlier README.md" in capsys.readouterr().err
    assert (out / "README.md").read_text() == "mine"
    assert (out / "tokenizer.json").read_text() == "theirs"


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json"])
def test_an_input_that_links_into_the_output_is_kept(folder, tmp_path, capsys, name):
    (out := tmp_path / "out").mkdir()
    (folder / name).rename(out / name)
    (folder / name).symlink_to(out / name)
    before = (out / name).read_bytes()
    assert "holds the input" in refusal(capsys, "quantize", folder, out, "int8", "--force")
    assert (out / name).read_bytes() == before


def test_only_the_models_files_travel_and_no_mode_widens(folder, tmp_path, capsys):
    (private := tmp_path / "private").write_text("secret")
    for path in private, folder / "model.safetensors", folder / "README.md":
        path.chmod(0o600)
    for name in "notes.txt", "vocab.json":
        (folder / name).symlink_to(private)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**config, "_name_or_path": str(folder)}))
    out = tmp_path / "out"
    assert lowp("quantize", folder, out, "int8") == 0
    assert "notes.txt" not in names_in(out) and "notes.txt" in capsys.readouterr().err
    assert {mode_of(out / n) for n in ("vocab.json", "README.md", "model.safetensors")} == {0o600}
    assert mode_of(out / "tokenizer.json") == mode_of(folder / "tokenizer.json")
    assert str(tmp_path) not in (out / "config.json").read_text()

    source = write_gguf(tmp_path / "in.gguf", gguf_tensors())
    source.chmod(0o640)
    assert lowp("quantize", source, tmp_path / "out.gguf", "Q8_0") == 0
    assert mode_of(tmp_path / "out.gguf") & 0o007 == 0


def test_the_hubs_cache_is_all_links(folder, tmp_path):
    snapshot, blobs = tmp_path / "models--a--b/snapshots/0a1b", tmp_path / "models--a--b/blobs"
    snapshot.mkdir(parents=True)
    names = names_in(folder)
    folder.rename(blobs)
    for name in names:
        (snapshot / name).symlink_to(f"../../blobs/{name}")
    assert lowp("quantize", snapshot, tmp_path / "out", "int8") == 0
    assert names_in(tmp_path / "out") == names


def test_further_parts_of_the_model_are_copied(folder, tmp_path):
    parts = ["", "1_Pooling", "2_Dense"]
    (folder / "modules.json").write_text(json.dumps([{"path": part} for part in parts]))
    for part in *parts[1:], "onnx":
        (folder / part).mkdir()
        (folder / part / "config.json").write_text("{}")
    for name in "2_Dense/model.safetensors", "mtp.safetensors":
        save_file({"mtp.weight": torch.ones(2, 2)}, folder / name)
    expected = names_in(folder) - {"onnx/config.json"}
    save_file({"lm_head.weight": torch.ones(2, 2)}, folder / "model.fp16.safetensors")
    assert lowp("quantize", folder, tmp_path / "out", "int8") == 0
    assert names_in(tmp_path / "out") == expected


def test_a_file_is_synced_before_it_takes_its_name_and_its_folder_after(
    folder, tmp_path, monkeypatch
):
    synced = {}

    def note(descriptor):
        path = Path(f"/proc/self/fd/{descriptor}").resolve()
        synced[path.stat().st_ino] = path, set(os.listdir(tmp_path))

    monkeypatch.setattr(os, "fsync", note)
    source = write_gguf(tmp_path / "in.gguf", gguf_tensors())
    writers = {
        "out": lambda path: lowp("quantize", folder, path, "int8"),
        "out.gguf": lambda path: lowp("quantize", source, path, "Q8_0"),
        "saved": lambda path: lp.save_safetensors(path, {"x": torch.ones(2)}),
    }
    for name, write in writers.items():
        write(path := tmp_path / name)
        for file in path.iterdir() if path.is_dir() else [path]:
            assert ".partial" in str(synced[file.stat().st_ino][0])
        assert name in synced[tmp_path.stat().st_ino][1]


def test_a_missing_input_is_named(tmp_path, capsys):
    line = refusal(capsys, "quantize", tmp_path / "no/such", tmp_path / "out", "int4:64")
    assert "no/such: there is no such file or folder" in line
