"""What travels to an output, what it keeps, who may read it, and when it is on the disk."""

import json
import os
import stat
from pathlib import Path

import pytest
import torch
from checkpoints import tiny_llama
from model_files import lowp, refusal, write_gguf
from model_files import tiny_llama as gguf_tensors
from safetensors.torch import save_file

import lowp_sycl as lp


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


def test_force_keeps_a_document_that_the_user_has_edited(folder, tmp_path):
    out = tmp_path / "out"
    assert lowp("quantize", folder, out, "int8") == 0
    for name in "README.md", "tokenizer.json":
        (out / name).write_text("mine")
    assert lowp("quantize", folder, out, "int4:32", "--force") == 0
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
    assert lowp("quantize", folder, out := tmp_path / "out", "int8") == 0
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
