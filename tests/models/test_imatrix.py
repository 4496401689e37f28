"""lp.load_imatrix and --imatrix."""

import numpy as np
import pytest
from model_files import (
    assert_same_file,
    layered,
    lowp,
    refusal,
    same_mixture,
    statistics,
    write_gguf,
    write_imatrix,
    write_legacy_imatrix,
)
from toolkit import assert_same

import lowp_sycl as lp

TENSORS = layered(1, experts=2)
PLAIN, EXPERTS = "blk.0.attn_q.weight", "blk.0.ffn_up_exps.weight"


@pytest.fixture
def source(tmp_path):
    return write_gguf(tmp_path / "in.gguf", TENSORS)


def test_load_gives_what_quantize_takes(source, tmp_path):
    entries = statistics(TENSORS)
    entries[EXPERTS][1][:, 0] = 4, 0
    matrix = write_imatrix(tmp_path / "matrix", entries)
    loaded = lp.load_imatrix(matrix)
    assert set(loaded) == set(entries)
    assert_same(loaded[PLAIN], np.divide(*entries[PLAIN])[0])
    assert_same(loaded[EXPERTS], np.stack([entries[EXPERTS][0][0] / 4, np.ones(256, "f4")]))
    same_mixture(source, "Q4_0", "--imatrix", matrix)
    for name in PLAIN, EXPERTS:
        q = lp.quantize(TENSORS[name], "q4_0", importance=loaded[name])
        assert_same(q.data, lp.asnumpy(lp.load_gguf(tmp_path / "theirs.gguf")[name].data))


@pytest.mark.parametrize("trailer", [{}, {"trailer": b""}])
def test_the_legacy_layout(source, tmp_path, trailer):
    entries = statistics(TENSORS)
    matrix = write_legacy_imatrix(tmp_path / ("long name " * 13), entries, **trailer)
    for name, importance in lp.load_imatrix(matrix).items():
        np.testing.assert_allclose(importance, np.divide(*entries[name]).ravel(), rtol=1e-6)
    same_mixture(source, "Q4_0", "--imatrix", matrix)


@pytest.mark.parametrize("write", [write_imatrix, write_legacy_imatrix])
def test_zeros_count_as_an_unused_expert(source, tmp_path, capsys, write):
    entries, matrix = statistics(TENSORS), tmp_path / "matrix"
    sums, counts = entries[EXPERTS]
    sums[1] = counts[1]
    same_mixture(source, "Q4_0", "--imatrix", write(matrix, entries))
    assert "all zero" not in capsys.readouterr().err
    sums[1] = 0
    target = tmp_path / "zeros.gguf"
    assert lowp("quantize", source, target, "Q4_0", "--imatrix", write(matrix, entries)) == 0
    assert (
        f"all zero is taken as ones, as for an unused expert, in {EXPERTS}"
        in capsys.readouterr().err
    )
    assert_same_file(target, tmp_path / "theirs.gguf")
    sums[0] = 0
    with pytest.warns(UserWarning, match=EXPERTS):
        assert (lp.load_imatrix(write(matrix, entries))[EXPERTS] == 1).all()


@pytest.mark.parametrize("write", [write_imatrix, write_legacy_imatrix])
@pytest.mark.parametrize("bad", ["NaN", "inf", "-3", "128 values", "256 values"])
def test_bad_importance_is_named_before_anything_is_written(source, tmp_path, capsys, write, bad):
    entries = statistics(TENSORS)
    sums, counts = entries[EXPERTS]
    if bad.endswith("values"):
        entries[EXPERTS] = sums[:1, : int(bad[:3])], counts[:1]
    else:
        sums[1, 7], counts[1] = float(bad), 3
        with pytest.raises(lp.LowpValueError, match=f"'{EXPERTS}' holds {bad}"):
            lp.load_imatrix(write(tmp_path / "matrix", entries))
    matrix = write(tmp_path / "matrix", entries)
    # This output could not even be opened.
    command = "quantize", source, tmp_path / "absent" / "out.gguf", "Q8_0", "--imatrix", matrix
    for line in refusal(capsys, *command), refusal(capsys, "compare", source, "--imatrix", matrix):
        assert f"'{EXPERTS}'" in line and bad in line


def test_missing_importance(source, tmp_path, capsys):
    matrix = write_imatrix(tmp_path / "matrix", statistics(TENSORS))
    command = "quantize", source, tmp_path / "out.gguf"
    some = "--imatrix", matrix, "--exclude-weights", "attn_q"
    assert "or --imatrix FILE" in refusal(capsys, *command, "IQ1_M")
    assert f"'{PLAIN}' needs importance" in refusal(capsys, *command, "Q2_K_S", *some)
    assert lowp(*command, "IQ2_M", "--dry-run") == 0
    assert "needs importance" in capsys.readouterr().err
    assert set(tmp_path.iterdir()) == {source, matrix}
    assert lowp(*command, "Q2_K_S", *some, "--tensor-type", "attn_q=Q3_K") == 0
    assert f"no importance is used for {PLAIN}\n" in capsys.readouterr().err


def test_files_that_do_not_serve(source, tmp_path, capsys):
    entry, matrix = statistics(TENSORS)[PLAIN], tmp_path / "matrix"
    command = "quantize", source, tmp_path / "out.gguf", "Q8_0", "--imatrix"
    assert "no importance matrix" in refusal(capsys, *command, source)
    assert "none of them" in refusal(capsys, *command, write_imatrix(matrix, {"other": entry}))
    write_gguf(matrix, {f"{PLAIN}.in_sum2": entry[0]})
    assert f"'{PLAIN}' lacks" in refusal(capsys, *command, matrix)
    write_imatrix(matrix, {PLAIN: entry})
    line = refusal(capsys, "quantize", source, matrix, "Q8_0", "--force", "--imatrix", matrix)
    assert "is the input" in line
    whole = write_legacy_imatrix(matrix, {PLAIN: (entry[0][:, :4], entry[1])}, b"").read_bytes()
    for content in [*(whole[:n] for n in range(len(whole))), b"Calibration text, by mistake"]:
        matrix.write_bytes(content)
        with pytest.raises(lp.LowpValueError, match="no importance matrix, or is truncated"):
            lp.load_imatrix(matrix)
    with pytest.raises(FileNotFoundError, match="absent"):
        lp.load_imatrix(tmp_path / "absent")


def test_the_output_names_no_folder(source, tmp_path):
    trailer = b"\7\0\0\0\22\0\0\0/home/ada/text.txt"
    matrix = write_legacy_imatrix(tmp_path / "matrix.dat", statistics(TENSORS), trailer)
    assert lowp("quantize", source, tmp_path / "out.gguf", "Q4_0", "--imatrix", matrix) == 0
    metadata = lp.load_gguf(tmp_path / "out.gguf").metadata
    assert metadata["quantize.imatrix.file"] == "matrix.dat"
    assert metadata["quantize.imatrix.dataset"] == "text.txt"
