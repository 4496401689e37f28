"""lowp-sycl compare."""

import csv
import itertools
import json

import gguf
import ml_dtypes
import numpy as np
import pytest
from matplotlib.image import imread
from model_files import (
    Type,
    layered,
    llama,
    lowp,
    read_tensors,
    refusal,
    statistics,
    tiny_llama,
    weights,
    write_gguf,
    write_imatrix,
)
from safetensors.numpy import save_file

from lowp_sycl.check import quant_references
from lowp_sycl.jobs import plot as plotting
from lowp_sycl.models import values


def snr_db(pairs):
    pairs = [(x.astype("f8"), y.astype("f8")) for x, y in pairs]
    noise = sum(np.square(x - y).sum() for x, y in pairs)
    return 10 * np.log10(sum(np.square(x).sum() for x, _ in pairs) / noise)


def through(x, kind):
    return gguf.dequantize(gguf.quantize(x.astype("f4"), kind), kind)


@pytest.fixture
def compare(capsys):
    def run(model, formats, *options):
        capsys.readouterr()
        assert lowp("compare", model, "--formats", formats, "--output", "json", *options) == 0
        return json.loads(capsys.readouterr().out, parse_constant=pytest.fail)

    return run


@pytest.fixture
def saved(tmp_path):
    def save(tensors):
        save_file(tensors, tmp_path / "model.safetensors")
        return tmp_path / "model.safetensors"

    return save


def test_figures_are_those_of_llama_quantizes_file(tmp_path, compare, monkeypatch):
    monkeypatch.setattr(values, "CHUNK_ELEMENTS", 512)
    tensors = {**tiny_llama(), "narrow.weight": weights(9, 96)}
    source = write_gguf(tmp_path / "in.gguf", tensors)
    report = compare(source, "Q4_K, q5_0,bf16", "--pure")
    assert report["kept"] == ["blk.2.attn_norm.weight"]
    assert [row["fallbacks"] for row in report["formats"]] == [1, 0, 0]
    for row, name in zip(report["formats"], ["q4_k", "q5_0", "bf16"], strict=True):
        llama("llama-quantize", "--tensor-type", f".*={name}", source, tmp_path / name, name)
        written = read_tensors(tmp_path / name)
        assert row["bytes"] == sum(tensor.n_bytes for tensor in written.values())
        assert row["bits_per_weight"] == 8 * row["bytes"] / sum(x.size for x in tensors.values())
        del written["blk.2.attn_norm.weight"]
        pairs = {
            n: (tensors[n], gguf.dequantize(t.data, t.tensor_type)) for n, t in written.items()
        }
        assert row["snr_db"] == pytest.approx(snr_db(pairs.values()), abs=1e-3)
        each = {n: snr_db([pair]) for n, pair in pairs.items()}
        assert [tensor["name"] for tensor in row["tensors"]] == sorted(each, key=each.get)
        assert {t["name"]: t["snr_db"] for t in row["tensors"]} == pytest.approx(each, abs=1e-3)


def test_mixtures_with_importance_and_their_finished_files(tmp_path, compare, capsys):
    tensors = layered(2, experts=3)
    source, entries = write_gguf(tmp_path / "in.gguf", tensors, layers=2), statistics(tensors)
    weighted = "--imatrix", write_imatrix(tmp_path / "imatrix.gguf", entries)
    rows = compare(source, "q3_k_m,q4_0", *weighted)["formats"]
    assert [row["format"] for row in rows] == ["Q3_K_M", "Q4_0"]
    roots = {name: np.sqrt(sums / counts)[:, None] for name, (sums, counts) in entries.items()}
    for row in rows:
        finished = tmp_path / "finished.gguf"
        llama("llama-quantize", *weighted, source, finished, row["format"], 1)
        written = {n: t for n, t in read_tensors(finished).items() if "gate_inp" not in n}
        each = {}
        for name, t in written.items():
            pair = tensors[name], gguf.dequantize(t.data, t.tensor_type)
            each[name] = snr_db([[x * roots.get(name, 1) for x in pair]])
        assert lowp("compare", finished, "--against", source, *weighted, "--output", "json") == 0
        (scored,) = json.loads(capsys.readouterr().out)["formats"]
        assert (scored["format"], scored["bytes"]) == ("finished.gguf", row["bytes"])
        for found in row["tensors"], scored["tensors"]:
            assert {t["name"]: t["snr_db"] for t in found} == pytest.approx(each, abs=1e-3)
            assert all(t["type"].upper() == written[t["name"]].tensor_type.name for t in found)


def test_against_lists_each_tensor_and_wants_the_same_model(tmp_path, capsys):
    tensors, finished = tiny_llama(), tmp_path / "=\x1b.gguf"
    source = write_gguf(tmp_path / "in.gguf", tensors)
    x, norm = tensors["output.weight"], tensors["blk.2.attn_norm.weight"]
    coded = gguf.quantize(x.astype("f4"), Type.Q4_0), Type.Q4_0
    write_gguf(finished, {**tensors, "output.weight": coded, "blk.2.attn_norm.weight": 1.5 * norm})
    command = "compare", finished, "--against", source
    assert lowp(*command, "--output", "csv") == 0
    first, second, *rest = csv.DictReader(capsys.readouterr().out.splitlines())
    assert (first["format"], first["name"]) == ("'=\\x1b.gguf", "blk.2.attn_norm.weight")
    assert float(second["snr_db"]) == pytest.approx(snr_db([(x, through(x, Type.Q4_0))]), abs=1e-3)
    assert [row["snr_db"] for row in rest] == ["inf"] * 5
    assert lowp(*command, "--formats", "q8_0", "--pure") == 0
    out = capsys.readouterr().out
    assert all(name in out for name in [*tensors, "q8_0"]) and "\x1b" not in out
    for changed, words in [
        ({**tensors, "output.weight": x[1:]}, "has the shape (4, 256)"),
        ({**tensors, "new": x}, "'new' of shape (5, 256) is not in"),
        ({"output.weight": x}, "is not in"),
    ]:
        write_gguf(finished, changed)
        assert words in refusal(capsys, *command)


def test_labels_are_clear_of_each_other_and_name_fallbacks(tmp_path, monkeypatch):
    figures, figure_of = [], plotting.figure_of
    monkeypatch.setattr(
        plotting, "figure_of", lambda *a: figures.append(figure_of(*a)) or figures[0]
    )
    tensors = {"a.weight": weights(64, 96), "b.weight": weights(2, 256)}
    formats = "q8_0,q6_k,q5_k,q5_1,q5_0,q4_k,q4_1,q4_0,iq4_xs,iq4_nl,q3_k,q2_k"
    source = write_gguf(tmp_path / "in.gguf", tensors)
    assert (
        lowp("compare", source, "--formats", formats, "--pure", "--plot", tmp_path / "a.png") == 0
    )
    (axes,) = figures[0].axes
    labels = [text for text in axes.texts if text.get_text()]
    lines = [line for text in labels for line in text.get_text().split("\n")]
    assert sorted(line.split()[0] for line in lines) == sorted(formats.split(","))
    assert {"q4_k (92% fallback)", "q4_0"} <= set(lines)
    boxes = [text.get_window_extent() for text in labels]
    assert not any(a.overlaps(b) for a, b in itertools.combinations(boxes, 2))
    assert all(axes.bbox.count_contains(box.corners()) == 4 for box in boxes)


def test_masks_are_no_weights(saved, compare, device):
    matrix = weights(64, 96, dtype="float32")
    path = saved(
        {
            "h.0.attn.c_attn.weight": matrix,
            "h.0.attn.c_attn.bias": weights(96, dtype="float32"),
            "h.0.attn.bias": np.tril(np.ones((1, 1, 64, 64), "f4")),
            "h.0.attn.masked_bias": np.array(-np.inf, "f4"),
            "position_ids": np.arange(64).reshape(1, 64),
            "wpe.weight": weights(4, 64, dtype="float32"),
        }
    )
    report = compare(path, "q8_0", *(["-b", device] if device else []))
    assert sorted(report["left_out"]) == ["h.0.attn.bias", "h.0.attn.masked_bias", "position_ids"]
    assert report["weights"] == 64 * 96 + 96 + 4 * 64
    (row,) = report["formats"]
    assert row["bytes"] == 64 * 3 * 34 + 4 * (96 + 4 * 64)
    assert row["snr_db"] == pytest.approx(snr_db([(matrix, through(matrix, Type.Q8_0))]), abs=1e-3)


def test_a_folder_of_shards_without_conventional_names(tmp_path, compare):
    tensors = {"w1": weights(8, 64, dtype=ml_dtypes.bfloat16), "w2": weights(4, 32, dtype="f8")}
    for name, x in tensors.items():
        save_file({name: x}, tmp_path / f"{name}.safetensors")
    (row,) = compare(tmp_path, "q4_0")["formats"]
    expected = snr_db([(x, through(x, Type.Q4_0)) for x in tensors.values()])
    assert (row["bits_per_weight"], row["snr_db"]) == (4.5, pytest.approx(expected, abs=1e-3))


def test_formats_that_gguf_lacks(saved, compare, monkeypatch):
    monkeypatch.setattr(values, "CHUNK_ELEMENTS", 1024)
    x = weights(32, 128, dtype="float32")
    formats = "int8,int8:32,float8_e4m3fn,mxfp4,nvfp4,ggml_mxfp4"
    rows = compare(saved({"a.weight": x}), formats)["formats"]
    assert ",".join(row["format"] for row in rows) == formats
    assert [row["bits_per_weight"] for row in rows] == [8.25, 9, 8.25, 4.25, 4.5 + 1 / 128, 4.25]
    for row, group in zip(rows, (x, x.reshape(-1, 32)), strict=False):
        scale = np.abs(group).max(axis=1, keepdims=True) / np.float32(127)
        expected = snr_db([(group, np.rint(group / scale) * scale)])
        assert row["snr_db"] == pytest.approx(expected, abs=1e-3)
    assert all(12 < row["snr_db"] < 35 for row in rows[2:])


def test_odd_and_empty_matrices(saved, compare):
    tensors = {"odd.weight": weights(2, 50), "empty.weight": np.zeros((0, 32), "f2")}
    # As in the files of `quantize`, rows that are not whole blocks stay in floats.
    for unfit in compare(saved(tensors), "q4_k,mxint8")["formats"]:
        assert (unfit["bytes"], unfit["snr_db"], unfit["fallbacks"]) == (200, None, 1)
    (by_row,) = compare(saved(tensors), "int8")["formats"]
    assert by_row["bytes"] == 2 * (50 + 2) and by_row["snr_db"] > 30


def test_a_quantized_model_is_measured_against_its_own_values(tmp_path, capsys):
    data = gguf.quantize(weights(8, 64, dtype="f4"), Type.Q8_0)
    source = write_gguf(tmp_path / "in.gguf", {"a.weight": (data, Type.Q8_0)})
    assert lowp("compare", source, "--formats", "q8_0,q4_0", "--output", "csv") == 0
    out, err = capsys.readouterr()
    same, smaller = csv.DictReader(out.splitlines())
    x = gguf.dequantize(data, Type.Q8_0)
    assert (same["snr_db"], same["worst_1_tensor"]) == ("inf", "")
    assert float(smaller["snr_db"]) == pytest.approx(snr_db([(x, through(x, Type.Q4_0))]), abs=1e-3)
    assert "already holds q8_0" in err


def test_no_error_is_null_in_json(saved, compare):
    (row,) = compare(saved({"zero.weight": np.zeros((2, 32), "f2")}), "q8_0")["formats"]
    assert row["snr_db"] is None and row["tensors"][0]["snr_db"] is None


def test_names_stay_text(saved, capsys, compare):
    names = ['=HYPERLINK("x"),.weight', "\x1b[2J\r\n\N{RIGHT-TO-LEFT OVERRIDE}.weight", "@a.weight"]
    tensors = {name: weights(2, 32, seed=seed) for seed, name in enumerate(names)}
    path = saved({**tensors, "\x1b[31mmask": weights(2, 2)})
    assert {t["name"] for t in compare(path, "q6_k")["formats"][0]["tensors"]} == set(names)
    escaped = "\\x1b[2J\\r\\n\\u202e.weight"

    assert lowp("compare", path, "--formats", "q6_k") == 0
    out = capsys.readouterr().out
    assert all(line.isprintable() for line in out.split("\n"))
    assert escaped in out and "q6_k -> q8_0 for 3 tensors" in out

    assert lowp("compare", path, "--formats", "q6_k", "--output", "csv") == 0
    (row,) = csv.DictReader(capsys.readouterr().out.splitlines())
    cells = {row[f"worst_{rank}_tensor"] for rank in (1, 2, 3)}
    assert cells == {f"'{names[0]}", escaped, "'@a.weight"}


def test_the_plot(tmp_path, capsys):
    source, plot = write_gguf(tmp_path / "$\\x$.gguf", tiny_llama()), tmp_path / "cost.png"
    command = ["compare", source, "--formats", "q8_0,q4_0,f16", "--plot", plot]
    assert lowp(*command) == 0
    blue = np.abs(imread(plot)[..., :3] - np.array([31, 119, 180]) / 255).max(axis=-1) < 0.01
    assert blue[:, :750].any() and blue[:, 750:].any()
    assert "--force" in refusal(capsys, *command)
    assert lowp(*command, "--force") == 0
    assert "is the input" in refusal(capsys, *command[:-1], source, "--force")
    assert "end in .png" in refusal(capsys, *command[:-1], tmp_path / "cost.pdf")
    assert set(tmp_path.iterdir()) == {source, plot}


@pytest.mark.parametrize(
    ("formats", "words"),
    [
        (",", "is empty"),
        ("q4_k_m", "convert_hf_to_gguf.py"),
        ("q8_0,q9", "q9 is not"),
        ("iq2_xs", "needs importance to become iq2_xs"),
        ("q8_k", "not a type that lowp-sycl writes"),
        ("q8_0:64", "such as int4:32"),
        ("int4:0", "such as int4:32"),
    ],
)
def test_wrong_formats(saved, capsys, formats, words):
    path = saved({"a.weight": weights(2, 256)})
    assert words in refusal(capsys, "compare", path, "--formats", formats)


def test_unusable_models(saved, capsys):
    assert "no weights" in refusal(capsys, "compare", saved({"a.bias": weights(32)}))
    x = weights(4, 32)
    x[2, 3] = np.nan
    line = refusal(capsys, "compare", saved({"a.weight": x}), "--formats", "mxfp4")
    assert "tensor 'a.weight' holds NaN at [2, 3]" in line


def test_nvfp4_has_one_tensor_scale_however_it_is_cut(saved, compare, monkeypatch, device):
    monkeypatch.setattr(values, "CHUNK_ELEMENTS", 256)
    x = weights(16, 64, dtype="float32")
    x[:4], x[9, 5] = 0, -7001
    (row,) = compare(saved({"a.weight": x}), "nvfp4", *(["-b", device] if device else []))[
        "formats"
    ]
    whole = quant_references.dequantize(quant_references.quantize(x, "nvfp4"), "nvfp4")
    assert row["snr_db"] == pytest.approx(snr_db([(x, whole)]), abs=1e-3)


def test_a_value_that_decodes_to_infinity_is_not_left_out(saved, capsys):
    path = saved({"a.weight": np.full((2, 32), np.finfo("f4").max)})
    line = refusal(capsys, "compare", path, "--formats", "int8")
    assert "'a.weight' is too large for int8" in line


def test_weights_in_integer_codes_get_a_notice(saved, capsys):
    path = saved({"a.qweight": np.ones((4, 4), "i4"), "b.weight": weights(2, 32)})
    assert lowp("compare", path, "--formats", "q8_0", "--output", "csv") == 0
    assert "integer codes (a.qweight)" in capsys.readouterr().err


def test_a_long_block_size_is_read_whole(saved, compare):
    (row,) = compare(saved({"a.weight": weights(2, 32)}), "int8:1000000000000032")["formats"]
    assert row["format"] == "int8:1000000000000032"
