"""lowp_sycl.jobs: its keywords, results and progress, and what an output records."""

import inspect
import io
import json
import re
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors
from checkpoints import loaded, write_f16
from huggingface_hub import ModelCard
from model_files import lowp

import lowp_sycl as lp
from lowp_sycl import jobs
from lowp_sycl.cli import long_job, parser
from lowp_sycl.jobs import progress

KEY, REVISION = "lowp_sycl.record", "0123456789" * 4


@pytest.mark.parametrize(
    ("words", "more"),
    [
        ("quantize a b", {"tensor_type_file"}),
        ("evaluate a --against b --text c", set()),
        ("compare a", set()),
    ],
)
def test_the_keywords_are_the_commands_flags(words, more):
    job, own = getattr(jobs, words.split()[0]), [] if more else ["output"]
    flags = long_job.keywords(parser.parse(words.split()), *own)
    assert flags.keys() | more == inspect.signature(job).parameters.keys()


def test_format_may_follow_the_data(home):
    found = parser.parse(["quantize", "a", "b", "--calibrate", str(home / "text"), "int4:64"])
    assert (found.calibrate, found.format) == ([home / "text"], "int4:64")


def test_a_call_writes_the_commands_files_in_silence_from_any_thread(home, tmp_path, capfd):
    assert (
        lowp("quantize", home / "model", tmp_path / "a", "int4:32", "--tensor-type", "down=int8")
        == 0
    )
    capfd.readouterr()
    with ThreadPoolExecutor() as pool:
        given = str(home / "model"), str(tmp_path / "b"), "int4:32"
        found = pool.submit(
            jobs.quantize, *given, tensor_type={"down": "int8", "x+y": "keep"}
        ).result()
    assert capfd.readouterr() == ("", "")
    assert found.notices == ["--tensor-type x+y=keep applies to no tensor"]
    assert found.types["model.layers.0.mlp.down_proj.weight"] == "int8"
    assert found.bytes == found.files[0].stat().st_size and found.bits_per_weight < 10
    ours, theirs = (lp.load_safetensors(tmp_path / name) for name in "ab")
    assert all(lp.asnumpy(ours[k]).tobytes() == lp.asnumpy(x).tobytes() for k, x in theirs.items())


def test_compare_gives_the_commands_figures(home, capsys):
    found = jobs.compare(home / "model", ["int8", "int4:32"])
    assert capsys.readouterr() == ("", "")
    assert lowp("compare", home / "model", "--formats", "int8,int4:32", "--output", "json") == 0
    assert json.loads(json.dumps(found.as_json())) == json.loads(capsys.readouterr().out)
    assert found.formats[0].snr_db > found.formats[1].snr_db + 18


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"chunks": 0, "calibrate": True}, "--chunks must be"),
        ({"chunks": 2.5, "calibrate": True}, "--chunks must be"),
        ({"seed": -1, "calibrate": True}, "--seed must be"),
        ({"chunks": 4}, "need --calibrate"),
        ({"calibrate": []}, "has 0 tokens"),
        ({"calibrate": ["a.txt", "b.txt"]}, "files are Paths"),
        ({"column": "text"}, "--column needs"),
        ({"bits": 4}, "--bits is for a GGUF"),
        ({"tensor_type": [3]}, "takes strings"),
        ({"progress": "yes"}, "progress must be"),
    ],
)
def test_bad_keywords(home, tmp_path, options, words):
    with pytest.raises(lp.LowpError, match=words):
        jobs.quantize(home / "model", tmp_path / "out", "int8", **options)
    assert not any(tmp_path.iterdir())


def test_a_function_hears_of_each_stage_and_can_stop_the_job(home, tmp_path):
    heard, given = {}, (home / "model", tmp_path / "out", "int8")

    def hear(stage, share):
        heard.setdefault(stage, []).append(share)

    jobs.quantize(*given, calibrate=True, chunks=2, progress=hear)
    assert list(heard) == ["sampling", "calibrating", "writing"]
    assert all(own == sorted(own) and 0.95 < own[-1] <= 1 for own in heard.values())
    shutil.rmtree(tmp_path / "out")
    for last in heard:
        with pytest.raises(ZeroDivisionError):
            jobs.quantize(
                *given, calibrate=True, chunks=1, progress=lambda s, _, k=last: 1 / (s != k)
            )
        assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("kind", ["log", "terminal", "notebook"])
def test_progress_shows(home, tmp_path, monkeypatch, kind):
    module = "ipykernel.iostream" if kind == "notebook" else "io"
    stream = type(
        "Stream", (io.StringIO,), {"isatty": lambda _: kind == "terminal", "__module__": module}
    )()
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(progress, "LOG_SECONDS" if kind == "log" else "REDRAW_SECONDS", 0)
    jobs.quantize(home / "model", tmp_path / "out", "int8", progress=True)
    line = r"\d+:\d\d writing \d+%"
    assert re.fullmatch(
        rf"({line}\n)+" if kind == "log" else rf"(\r{line} *)+\r +\r", stream.getvalue()
    )


def record_in(output):
    with safetensors.safe_open(output.files[0], "np") as file:
        return json.loads(file.metadata()[KEY])


def test_an_output_tells_how_it_was_made(home, tmp_path):
    source = tmp_path / "models--owner--name" / "snapshots" / REVISION
    shutil.copytree(home / "model", source)
    card = "---\r\nlicense: mit\r\nlanguage: [no]\r\ntags: [chat]\r\n"
    card += "base_model: owner/base\r\n---\r\n# Name\r\n"
    (source / "README.md").write_text(card)
    (rules := tmp_path / "secret rules").write_text("down=int8")
    options = {
        "calibrate": home / "text",
        "chunks": 3,
        "seed": np.int64(5),
        "tensor_type_file": rules,
    }
    found = jobs.quantize(source, tmp_path / "out", "int4:32", **options)
    assert (
        found.record
        == record_in(found)
        == {
            "version": 1,
            "lowp_sycl": lp.__version__,
            "source": "owner/name",
            "revision": REVISION,
            "format": "int4:32",
            "rules": ["down=int8"],
            "calibration": {"method": "sequential", "tokens": 384, "own_tokens": 192, "seed": 5},
        }
    )
    assert "language: [no]" in (found.path / "README.md").read_text()
    assert loaded(found).config.model_type == "llama"
    new = ModelCard.load(found.path / "README.md")
    assert (new.data.license, new.data.base_model) == ("mit", "owner/name")
    assert new.data.base_model_relation == "quantized" and "chat" in new.data.tags
    assert re.match(r"(?s)\s*> \*\*This model is quantized.*int4:32.*384 tokens.*# Name", new.text)
    for path in found.path.iterdir():
        assert not re.search(rb"secret|pytest|w\d+ w\d+ w", path.read_bytes())


@pytest.mark.parametrize(
    "card", [None, b"# Caf\xe9\n", b"---\n: : [\n---\ntext", b"---\nA rule\n---\n"]
)
def test_a_local_model_has_no_name_and_any_card_is_kept(home, tmp_path, card):
    source = shutil.copytree(home / "model", tmp_path / "secret")
    if card:
        (source / "README.md").write_bytes(card)
    for name in "int8", "int4:32":
        found = jobs.quantize(source, tmp_path / "out", name, force=True)
        new = (found.path / "README.md").read_bytes()
        assert f"`{name}`".encode() in new and new.endswith(card or b"without calibration.\n")
    assert b"secret" not in new and record_in(found)["source"] is None


def test_only_a_calibrated_gguf_has_a_record(home, tmp_path):
    source = write_f16(home / "model", tmp_path / "f16.gguf")
    plain = jobs.quantize(source, tmp_path / "plain.gguf", "Q4_0")
    assert plain.record is None and KEY not in lp.load_gguf(plain.path).metadata
    options = {"calibrate": True, "chunks": 1, "original": home / "model"}
    found = jobs.quantize(source, tmp_path / "out.gguf", "Q4_0", **options)
    assert json.loads(lp.load_gguf(found.path).metadata[KEY]) == found.record
    # Twice `chunks`, each as long as the model's context.
    assert (found.record["format"], found.record["calibration"]["tokens"]) == ("Q4_0", 2 * 64)
