"""Small model files, made with the gguf package, and the two programs that convert them."""

import filecmp
import os
import struct
import subprocess
import sys

import gguf
import ml_dtypes
import numpy as np
import pytest
from toolkit import ROOT, conda_prefix

from lowp_sycl.cli.main import main

Type = gguf.GGMLQuantizationType


def weights(*shape, dtype="float16", seed=0):
    """Heavy-tailed values of the size that trained weights have."""
    return np.array(0.02 * np.random.default_rng([seed, *shape]).standard_t(4, shape)).astype(dtype)


def tiny_llama(dtype="float16"):
    """Not in llama.cpp's order, and with rows that fit every block."""
    shapes = {
        "output.weight": (5, 256),
        "blk.10.attn_q.weight": (3, 256),
        "blk.2.attn_v.weight": (3, 512),
        "blk.2.attn_q.weight": (7, 256),
        "blk.2.ffn_up_exps.weight": (2, 3, 256),
        "token_embd.weight": (9, 256),
    }
    tensors = {name: weights(*shape, dtype=dtype) for name, shape in shapes.items()}
    return {**tensors, "blk.2.attn_norm.weight": weights(256, dtype="float32")}


def layered(layers, experts=0, tied=False, row=256, fused=False):
    """Every kind of tensor that a mixture tells apart, with two rows each."""
    names = ["token_embd", *([] if tied else ["output"])]
    attention = ["attn_qkv"] if fused else ["attn_q", "attn_k", "attn_v"]
    ffn = ["ffn_gate", "ffn_up", "ffn_down"]
    if experts:
        ffn = [*(f"{name}_exps" for name in ffn), "ffn_down_shexp", "ffn_gate_inp"]
    names += [f"blk.{k}.{n}" for k in range(layers) for n in (*attention, "attn_output", *ffn)]
    return {
        f"{name}.weight": weights(*[experts] * name.endswith("exps"), 2, row, seed=seed)
        for seed, name in enumerate(names)
    }


def write_gguf(path, tensors, extra=None, arch="llama", layers=11, heads=4, **options):
    """A tensor is an array, or (bytes, type). `extra` gets the writer, to add keys."""
    writer = gguf.GGUFWriter(path, arch, **options)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_context_length(64)
    writer.add_block_count(layers)
    writer.add_embedding_length(256)
    writer.add_feed_forward_length(256)
    writer.add_head_count(heads)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_token_list([b"a", b"", "\N{SNOWMAN}".encode(), b"\xff"])
    writer.add_token_scores([0.5, -1.0, 2.0, 0.0])
    if extra:
        extra(writer)
    return _finish(writer, tensors, path)


def _finish(writer, tensors, path):
    for name, tensor in tensors.items():
        data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        if data.dtype == ml_dtypes.bfloat16:
            data, kind = data.view(np.uint16), Type.BF16
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def statistics(tensors):
    """(sums, counts) for each matrix of a layer, as llama-imatrix collects them."""
    found = {}
    for seed, (name, x) in enumerate(tensors.items()):
        if name.startswith("blk.") and x.ndim > 1:
            rng, experts = np.random.default_rng(seed), len(x) if x.ndim == 3 else 1
            counts = rng.integers(3, 99, (experts, 1)).astype("f4")
            found[name] = (
                counts * rng.lognormal(0, 1.5, (experts, x.shape[-1])).astype("f4"),
                counts,
            )
    return found


def write_imatrix(path, entries):
    writer = gguf.GGUFWriter(path, "imatrix")
    writer.add_array("imatrix.datasets", ["first.txt", "second.txt"])
    writer.add_uint32("imatrix.chunk_count", 7)
    writer.add_uint32("imatrix.chunk_size", 512)
    tensors = {}
    for name, (sums, counts) in entries.items():
        tensors |= {f"{name}.in_sum2": sums, f"{name}.counts": counts}
    return _finish(writer, tensors, path)


def write_legacy_imatrix(path, entries, trailer=b"\7\0\0\0\5\0\0\0a.txt"):
    content = struct.pack("<i", len(entries))
    for name, (sums, counts) in entries.items():
        content += struct.pack(f"<i{len(name)}sii", len(name), name.encode(), 3, sums.size)
        content += (3 * sums / counts).tobytes()
    path.write_bytes(content + trailer)
    return path


def write_zeros(path, shape):
    """A sparse file with one float16 matrix: large, at no cost."""
    writer = gguf.GGUFWriter(path, "llama")
    nbytes = 2 * shape[0] * shape[1]
    writer.add_tensor_info("token_embd.weight", shape, np.dtype("float16"), nbytes)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    with open(path, "r+b") as file:
        file.truncate(-(-path.stat().st_size // 32) * 32 + nbytes)
    return path


def read_tensors(path):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}


def llama(program, *arguments, log=False, status=0):
    """It runs in the folder of an importance matrix, whose name it then records as ours does."""
    words, folder = list(map(str, arguments)), None
    if "--imatrix" in words:
        place = words.index("--imatrix") + 1
        folder, words[place] = os.path.split(words[place])
    done = subprocess.run(
        [conda_prefix("llama") / "bin" / program, *words],
        cwd=folder,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        timeout=600,
        check=False,
    )
    assert done.returncode == status, done.stderr[-2000:].decode(errors="replace")
    return (done.stderr if log else done.stdout).decode(errors="replace")


def lowp(*arguments):
    """The command line, in this process."""
    return main(list(map(str, arguments)))


def assert_same_file(ours, theirs):
    if not filecmp.cmp(ours, theirs, shallow=False):
        got, expected = read_tensors(ours), read_tensors(theirs)
        assert [(n, t.tensor_type.name) for n, t in got.items()] == [
            (n, t.tensor_type.name) for n, t in expected.items()
        ]
        assert [n for n in got if got[n].data.tobytes() != expected[n].data.tobytes()] == []
        pytest.fail("the tensors are the same, but the headers differ")


def types_in(path):
    return {name: tensor.tensor_type.name for name, tensor in read_tensors(path).items()}


def same_mixture(source, name, *options, device=None):
    """Both programs write the same file from the same arguments. Returns its tensors' types."""
    ours, theirs = source.with_name("ours.gguf"), source.with_name("theirs.gguf")
    llama("llama-quantize", *options, source, theirs, name, 1)
    own = ["--force", *(["-b", device] if device else [])]
    assert lowp("quantize", source, ours, *options, name, *own) == 0
    assert_same_file(ours, theirs)
    return types_in(ours)


def refusal(capsys, *arguments):
    """The one line with which the command fails."""
    capsys.readouterr()
    assert lowp(*arguments) == 2
    out, err = capsys.readouterr()
    assert out == ""
    assert err.count("\n") == 1
    return err


def quantized_smollm2(folder):
    """Runs the example, and gives its files in F16 and in Q4_K_M."""
    subprocess.run([sys.executable, ROOT / "examples/quantize_smollm2.py", folder], check=True)
    return folder / "smollm2-135m-f16.gguf", folder / "smollm2-135m-q4_k_m.gguf"
