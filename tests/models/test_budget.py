"""quantize --bits and --size."""

import itertools
import re

import numpy as np
import pytest
from model_files import (
    Type,
    assert_same_file,
    layered,
    llama,
    lowp,
    read_tensors,
    refusal,
    statistics,
    types_in,
    weights,
    write_gguf,
    write_imatrix,
)

from lowp_sycl.models.rules import budget

TENSORS = {
    **layered(2, experts=2),
    "a (b)=\x1b.weight": weights(3, 96),
    "odd.weight": weights(2, 5),
}


@pytest.fixture
def source(tmp_path):
    return write_gguf(tmp_path / "in.gguf", TENSORS, layers=2)


def bits_per_weight(path):
    tensors = read_tensors(path).values()
    return 8 * sum(t.n_bytes for t in tensors) / sum(t.n_elements for t in tensors)


@pytest.mark.parametrize("bits", ["3.2", "4.8", "7", "12.5"])
def test_bits_are_met_and_the_recipe_gives_the_same_file(source, tmp_path, capsys, bits):
    weighted = "--imatrix", write_imatrix(tmp_path / "matrix", statistics(TENSORS))
    first, again, recipe = (tmp_path / name for name in ("first", "again", "recipe"))
    assert lowp("quantize", source, first, "--bits", bits, *weighted) == 0
    assert 0.98 * float(bits) <= bits_per_weight(first) <= float(bits)
    out, err = capsys.readouterr()
    recipe.write_text(out)
    start, options = re.search(r"labelled as (\w+)", err)[1], ["--tensor-type-file", recipe]
    assert lowp("quantize", source, again, start, *weighted, *options) == 0
    assert_same_file(first, again)
    if bits == "7":
        llama("llama-quantize", *weighted, *options, source, again, start)
        assert_same_file(first, again)


@pytest.mark.parametrize(("size", "nbytes"), [("12.3kB", 12_300), ("0.012 MiB", 12_582)])
@pytest.mark.parametrize("split", [[], ["--keep-split"]])
def test_a_size_counts_whole_files(tmp_path, size, nbytes, split):
    write_gguf(tmp_path / "in.gguf", TENSORS, split_max_tensors=9)
    assert lowp("quantize", min(tmp_path.iterdir()), tmp_path / "out", "--size", size, *split) == 0
    slack = 0.1 * sum(x.size for x in TENSORS.values()) / 8
    assert nbytes - slack <= sum(path.stat().st_size for path in tmp_path.glob("out*")) <= nbytes


def test_the_limits_of_a_budget(source, tmp_path, capsys):
    command = "quantize", source, tmp_path / "out.gguf", "--force"
    line = refusal(capsys, *command, "--bits", "1")
    bits = re.search(r"has ([\d.]+) bits", line)[1]
    assert "need --imatrix" in line and lowp(*command, "--bits", bits) == 0
    size = re.search(r"([\d,]+) bytes", refusal(capsys, *command, "--size", "1"))[1]
    assert lowp(*command, "--size", size.replace(",", "")) == 0
    assert lowp(*command, "--bits", "99", "--tensor-type", "attn_k=q4_0") == 0
    for name, kind in types_in(tmp_path / "out.gguf").items():
        assert kind == ("Q4_0" if "attn_k" in name else "F16")


def test_bits_go_where_the_error_is(tmp_path):
    """Two tensors alike but for the importance: one has much of it on columns of small weights."""
    x = weights(16, 256)
    x[:, ::2] /= 16
    tensors = {"blk.0.a.weight": x, "blk.0.b.weight": x}
    source = write_gguf(tmp_path / "in.gguf", tensors)
    for delicate in tensors:
        entries = {name: (np.ones((1, 256), "f4"), np.ones((1, 1), "f4")) for name in tensors}
        entries[delicate][0][:, ::2] = 256
        options = "--bits", "7.6", "--force", "--imatrix", write_imatrix(tmp_path / "m", entries)
        assert lowp("quantize", source, tmp_path / "out.gguf", *options) == 0
        for name, kind in types_in(tmp_path / "out.gguf").items():
            assert kind == ("Q8_0" if name == delicate else "Q6_K")


def test_an_outlier_in_the_last_norm_gives_the_output_matrix_more_bits(tmp_path):
    """As in GPT-2. The two norms have the same sum of squares."""
    sizes = []
    for k, norm in enumerate([np.ones(256, "f4"), np.r_[15.92, [0.1] * 255].astype("f4")]):
        tensors = {f"blk.{n}.ffn_up.weight": weights(64, 256) for n in range(4)}
        tensors |= {"output.weight": weights(64, 256), "output_norm.weight": norm}
        source, out = write_gguf(tmp_path / f"in{k}", tensors, layers=4), tmp_path / f"out{k}"
        assert lowp("quantize", source, out, "--bits", "5") == 0
        sizes.append(read_tensors(out)["output.weight"].n_bytes)
    assert sizes[1] > 1.2 * sizes[0]


def test_a_sample_of_many_experts_and_a_bad_value_in_it(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(budget, "_SAMPLE_WEIGHTS", 4096)
    tensors = {"blk.0.ffn_up_exps.weight": weights(20, 9, 256)}
    matrix = write_imatrix(tmp_path / "matrix", statistics(tensors))
    source, target = write_gguf(tmp_path / "in.gguf", tensors), tmp_path / "out.gguf"
    command = "quantize", source, target, "--bits", "5.6", "--imatrix", matrix, "--force"
    assert lowp(*command) == 0
    assert read_tensors(target)["blk.0.ffn_up_exps.weight"].tensor_type == Type.Q5_K
    tensors["blk.0.ffn_up_exps.weight"][6, 4, 3] = np.nan
    write_gguf(source, tensors)
    assert "holds NaN at [6, 4, 3]" in refusal(capsys, *command)


def test_the_search_finds_the_best_choice():
    rng = np.random.default_rng(0)
    for _ in range(40):
        options = [[(int(rng.integers(99)), rng.random()) for _ in range(4)] for _ in range(5)]
        limit = sum(item[0][0] for item in options) + int(rng.integers(50))
        totals = [np.sum(choice, axis=0) for choice in itertools.product(*options)]
        chosen = budget.choose(options, limit)
        size, harm = np.sum([item[k] for item, k in zip(options, chosen, strict=True)], axis=0)
        assert size <= limit and harm == pytest.approx(min(h for s, h in totals if s <= limit))
