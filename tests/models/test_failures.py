"""Nothing is lost: each failure is one line, a non-zero status, and no partial output."""

import os
import re
import signal
import struct
import subprocess
import sys
import time
from pathlib import Path

import gguf
import numpy as np
import pytest
from model_files import Type, lowp, refusal, tiny_llama, weights, write_gguf, write_zeros
from safetensors.numpy import save_file
from toolkit import ROOT, run_python

import lowp_sycl as lp
from lowp_sycl.models import values


@pytest.fixture
def source(tmp_path):
    return write_gguf(tmp_path / "in.gguf", tiny_llama())


@pytest.fixture
def fails(tmp_path, capsys):
    """Runs quantize, and checks that it fails and leaves the folder as it was."""

    def content():
        return {p: p.read_bytes() if p.is_file() else None for p in tmp_path.iterdir()}

    def run(source, *options, output="out.gguf", name="Q8_0"):
        before = content()
        line = refusal(capsys, "quantize", source, tmp_path / output, name, *options)
        assert content() == before
        return line

    return run


def test_an_existing_output_needs_force(source, tmp_path, fails):
    target = tmp_path / "out.gguf"
    target.write_text("precious")
    assert f"{target} exists; pass --force" in fails(source)
    assert lowp("quantize", source, target, "Q8_0", "--force") == 0
    assert target.read_bytes().startswith(b"GGUF")
    assert target.stat().st_mode == source.stat().st_mode
    assert set(tmp_path.iterdir()) == {source, target}


def test_force_replaces_a_links_target_and_keeps_the_mode(source, tmp_path):
    (tmp_path / "store").mkdir()
    target, link = tmp_path / "store" / "model.gguf", tmp_path / "link.gguf"
    target.touch(0o600)
    link.symlink_to("store/model.gguf")
    assert lowp("quantize", source, link, "Q8_0", "--force") == 0
    assert link.is_symlink() and target.read_bytes().startswith(b"GGUF")
    assert target.stat().st_mode & 0o777 == 0o600
    assert list(target.parent.iterdir()) == [target]


@pytest.mark.parametrize("end", ["/", "/."])
def test_a_folders_name_is_no_output(source, tmp_path, capsys, end):
    name = f"{tmp_path}/new.png{end}"
    for command in (
        ["quantize", source, name, "Q8_0"],
        ["compare", source, "--plot", name],
        ["report", name],
    ):
        assert "names a folder" in refusal(capsys, *command)
    assert list(tmp_path.iterdir()) == [source]


def test_an_output_that_appears_meanwhile_survives(source, tmp_path, capsys, monkeypatch):
    target = tmp_path / "out.gguf"
    monkeypatch.setattr(values, "check_kept", lambda *_: target.write_text("precious"))
    assert "exists" in refusal(capsys, "quantize", source, target, "Q8_0")
    assert target.read_text() == "precious"
    assert set(tmp_path.iterdir()) == {source, target}


def test_the_input_is_never_the_output(source, tmp_path, fails):
    (tmp_path / "soft").symlink_to(source)
    os.link(source, tmp_path / "hard")
    for output in "in.gguf", "soft", "hard":
        assert "is the input" in fails(source, "--force", output=output)
    write_gguf(tmp_path / "m.gguf", tiny_llama(), split_max_tensors=4)
    first, second = sorted(tmp_path.glob("m-*"))
    assert "is the input" in fails(first, "--force", output=second.name)


def test_outputs_that_are_no_files(source, tmp_path, fails):
    os.mkfifo(tmp_path / "pipe")
    assert "not a regular file" in fails(source, "--force", output="pipe")
    assert "not a regular file" in fails(source, "--force", output=".")
    (tmp_path / "dangling").symlink_to("absent/out.gguf")
    assert "there is no folder" in fails(source, "--force", output="dangling")
    assert "there is no folder" in fails(source, output="absent/out.gguf")


@pytest.mark.parametrize("bad", ["NaN", "-inf"])
@pytest.mark.parametrize("name", ["Q8_0", "Q4_K", "MXFP4", "BF16", "F16"])
def test_a_bad_weight_is_named_with_its_place(tmp_path, fails, monkeypatch, name, bad):
    monkeypatch.setattr(values, "CHUNK_ELEMENTS", 512)
    tensors = tiny_llama()
    tensors["blk.2.ffn_up_exps.weight"][1, 2, 77] = float(bad)
    (tmp_path / "out.gguf").write_text("precious")
    line = fails(write_gguf(tmp_path / "in.gguf", tensors), "--force", name=name)
    assert f"in.gguf: tensor 'blk.2.ffn_up_exps.weight' holds {bad} at [1, 2, 77]" in line


def test_nan_in_a_tensor_that_is_only_copied(tmp_path, fails):
    tensors = tiny_llama()
    tensors["blk.2.attn_norm.weight"][5] = np.nan
    line = fails(write_gguf(tmp_path / "in.gguf", tensors))
    assert "'blk.2.attn_norm.weight' holds NaN at [5]" in line


@pytest.mark.parametrize(("name", "shown"), [("Q8_0", "q8_0"), ("F16", "float16")])
def test_values_too_large_for_the_type(tmp_path, fails, name, shown):
    tensors = tiny_llama("float32")
    tensors["output.weight"][3, 64] = 1e7
    line = fails(write_gguf(tmp_path / "in.gguf", tensors), name=name)
    assert f"'output.weight' is too large for {shown}, from [3, 64] on" in line


def test_every_truncation_is_refused(tmp_path, fails):
    whole = write_gguf(tmp_path / "in.gguf", {"a.weight": weights(2, 32)}).read_bytes()
    cut = tmp_path / "cut.gguf"
    for length in range(len(whole)):
        cut.write_bytes(whole[:length])
        with pytest.raises(lp.LowpValueError, match="truncated" if length >= 4 else "not a GGUF"):
            lp.load_gguf(cut)
    assert re.search(r"cut\.gguf has \d+ bytes, but tensor 'a\.weight' ends at", fails(cut))


def test_damage_to_any_byte_of_a_header_never_crashes(tmp_path):
    whole = write_gguf(tmp_path / "in.gguf", {"a.weight": weights(2, 32)}).read_bytes()
    refused = 0
    for place in range(len(whole) - 128):
        for byte in 0, 9, 0xFF:
            damaged = tmp_path / f"{place}-{byte}"
            damaged.write_bytes(whole[:place] + bytes([byte]) + whole[place + 1 :])
            try:
                model = lp.load_gguf(damaged)
                assert len(model.metadata) <= 10
                assert all(tensor.nbytes <= len(whole) for tensor in model.values())
            except lp.LowpValueError as error:
                assert str(damaged) in str(error)
                refused += 1
            damaged.unlink()
    assert refused > 500


def header(tensors, keys, rest=b""):
    return b"GGUF" + struct.pack("<IQQ", 3, tensors, keys) + rest


def key(layout, *fields):
    return struct.pack("<Q1s" + layout, 1, b"k", *fields)


def described(dims, kind=Type.F16, offset=0, name=b"t"):
    return struct.pack(f"<Q1sI{len(dims)}QIQ", 1, name, len(dims), *dims, kind, offset)


UNTRUE = {
    "tensors": (header(1 << 60, 0), "claims more"),
    "keys": (header(0, 1 << 60), "claims more"),
    "key length": (header(0, 1, struct.pack("<Q", (1 << 64) - 1)), "claims more"),
    "string": (header(0, 1, key("IQ", 8, 1 << 63)), "claims more"),
    "numbers": (header(0, 1, key("IIQ", 9, 4, 1 << 62)), "claims more"),
    "strings": (header(0, 1, key("IIQ", 9, 8, 1 << 40)), "claims more"),
    "arrays": (header(0, 1, key("IIQ", 9, 9, 1 << 40)), "claims more"),
    "nesting": (header(0, 1, key("I", 9) + struct.pack("<IQ", 9, 1) * 5000), "nests arrays"),
    "same key": (header(0, 2), "the key '' twice"),
    "size wraps": (header(1, 0, described([1 << 32, 1 << 32])), "'t' ends at"),
    "offset wraps": (header(1, 0, described([32], offset=(1 << 64) - 64)), "'t' ends at"),
    "empty but vast": (header(1, 0, described([0, 1 << 63])), "'t' has the impossible shape"),
    "axes": (header(1, 0, described([1] * 33)), "33 axes"),
    "value type": (header(0, 1, key("I", 13)), "unknown type 13"),
    "rows": (header(1, 0, described([33], Type.Q8_0)), "rows of 33"),
    "overlap": (header(2, 0, described([32]) + described([32], name=b"u")), "in one place"),
    "same name": (header(2, 0, described([32]) + described([32], offset=64)), "twice"),
    "version": (b"GGUF" + struct.pack("<I", 7), "version 7"),
    "no tensors": (header(0, 0), "no weights"),
}


@pytest.mark.parametrize("case", UNTRUE)
def test_untrue_headers(tmp_path, fails, case):
    content, words = UNTRUE[case]
    (tmp_path / "in.gguf").write_bytes(content + bytes(512))
    line = fails(tmp_path / "in.gguf")
    assert words in line and "in.gguf" in line


@pytest.mark.parametrize("content", [header(1 << 24, 0), header(0, 1, key("IIQ", 9, 8, 1 << 26))])
def test_counts_that_a_large_file_could_hold_meet_a_limit(tmp_path, content):
    with open(tmp_path / "in.gguf", "wb") as file:
        file.write(content)
        file.truncate(1 << 30)
    with pytest.raises(lp.LowpValueError, match="past the limit"):
        lp.load_gguf(tmp_path / "in.gguf")


def test_foreign_inputs(tmp_path, fails):
    save_file({"a.weight": weights(2, 32)}, tmp_path / "model.safetensors")
    assert "convert_hf_to_gguf.py" in fails(tmp_path / "model.safetensors")
    assert "not a GGUF file" in fails(tmp_path)
    (tmp_path / "lfs.gguf").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert "git lfs pull" in fails(tmp_path / "lfs.gguf")
    assert "absent.gguf" in fails(tmp_path / "absent.gguf")
    os.mkfifo(tmp_path / "pipe")
    assert "not a regular file" in fails(tmp_path / "pipe")
    swapped = write_gguf(tmp_path / "be.gguf", tiny_llama(), endianess=gguf.GGUFEndian.BIG)
    assert "big-endian" in fails(swapped)


def test_split_files_that_do_not_belong_together(tmp_path, fails):
    write_gguf(tmp_path / "m.gguf", tiny_llama(), split_max_tensors=3)
    first, second, third = sorted(tmp_path.glob("m-*"))
    renamed = first.rename(tmp_path / "renamed.gguf")
    assert "one of 3 parts" in fails(renamed)
    renamed.rename(first)
    third.unlink()
    assert f"{third} is missing" in fails(first)
    third.write_bytes(second.read_bytes())
    assert f"{third} is not part 3 of 3" in fails(first)
    write_gguf(tmp_path / "n.gguf", {**tiny_llama(), "x": weights(2)}, split_max_tensors=3)
    (tmp_path / "n-00003-of-00003.gguf").replace(third)
    assert "claims 7 tensors, but its parts hold 8" in fails(first)


def test_a_full_disk(tmp_path):
    """A limit on the size of files makes `write` fail as a full disk does."""
    source = write_zeros(tmp_path / "in.gguf", (1 << 14, 1 << 10))
    target = tmp_path / "out.gguf"
    target.write_text("precious")
    script = (
        "import resource, sys; from lowp_sycl.cli.main import main; "
        "resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 22, 1 << 22)); sys.exit(main())"
    )
    done = run_python("-c", script, "quantize", source, target, "Q8_0", "--force")
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr == f"lowp-sycl: {target} was not written: File too large\n"
    assert target.read_text() == "precious"
    assert set(tmp_path.iterdir()) == {source, target}


def start(*arguments):
    command = [sys.executable, "-m", "lowp_sycl", *arguments]
    return subprocess.Popen(
        command,
        cwd=ROOT,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        # A shell starts background jobs with Ctrl-C ignored.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt(tmp_path, number):
    source, target = write_zeros(tmp_path / "in.gguf", (1 << 20, 1 << 12)), tmp_path / "out.gguf"
    with start("quantize", source, target, "Q4_0") as process:
        while not any(path.stat().st_size > 1 << 20 for path in tmp_path.glob(".*")):
            assert process.poll() is None
            time.sleep(0.005)
        process.send_signal(number)
        assert process.stderr.read() == f"lowp-sycl: interrupted; {target} was not written\n"
    assert process.returncode == 130
    assert list(tmp_path.iterdir()) == [source]


def peak_private_bytes(*arguments):
    """The most memory, mapped files aside, that the command is seen to hold."""
    peak = 0
    with start(*arguments) as process:
        while process.poll() is None:
            status = Path(f"/proc/{process.pid}/status").read_text()
            peak = max(peak, sum(map(int, re.findall(r"Rss(?:Anon|Shmem):\s*(\d+)", status))))
            time.sleep(0.005)
        assert process.returncode == 0, process.stderr.read()
    return peak << 10


@pytest.mark.parametrize("command", ["quantize", "compare"])
@pytest.mark.slow
def test_memory_does_not_grow_with_the_model(tmp_path, command):
    """Each row of the large model is 512 MiB, and its output 288 MiB."""
    peaks = []
    for row_size in 256, 1 << 28:
        source, target = write_zeros(tmp_path / "in.gguf", (2, row_size)), tmp_path / "out.gguf"
        options = [target, "Q4_0"] if command == "quantize" else ["--formats", "q4_0"]
        peaks.append(peak_private_bytes(command, source, *options))
        target.unlink(missing_ok=True)
    assert peaks[1] - peaks[0] < 128 << 20


def test_chunks_respect_the_devices_limit(tmp_path, monkeypatch):
    small = lp.Capabilities(**{**vars(lp.capabilities()), "max_allocation_bytes": 10_000})
    monkeypatch.setattr(values, "capabilities", lambda device: small)
    tensor = lp.load_gguf(write_zeros(tmp_path / "in.gguf", (3, 4096)))._model.tensors
    sizes = [chunk.size for chunk in values.chunks(tensor["token_embd.weight"], None)]
    assert sum(sizes) == 3 * 4096
    assert 8 * max(sizes) <= 10_000
