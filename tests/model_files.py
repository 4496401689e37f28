"""Small model files, made with the gguf package, and the two programs that convert them."""

import subprocess

import gguf
import ml_dtypes
import numpy as np
from toolkit import conda_prefix

from lowp_sycl.cli.main import main

Type = gguf.GGMLQuantizationType


def weights(*shape, dtype="float16", seed=0):
    """Heavy-tailed values of the size that trained weights have."""
    return (0.02 * np.random.default_rng([seed, *shape]).standard_t(4, shape)).astype(dtype)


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


def write_gguf(path, tensors, extra=None, **options):
    """A tensor is an array, or (bytes, type). `extra` gets the writer, to add keys."""
    writer = gguf.GGUFWriter(path, "llama", **options)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_context_length(64)
    writer.add_block_count(11)
    writer.add_embedding_length(256)
    writer.add_feed_forward_length(256)
    writer.add_head_count(4)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_token_list([b"a", b"", "\N{SNOWMAN}".encode(), b"\xff"])
    writer.add_token_scores([0.5, -1.0, 2.0, 0.0])
    if extra:
        extra(writer)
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


def llama(program, *arguments):
    command = [conda_prefix("llama") / "bin" / program, *map(str, arguments)]
    done = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, timeout=600, check=False
    )
    assert done.returncode == 0, done.stderr[-2000:].decode(errors="replace")
    return done.stdout.decode(errors="replace")


def lowp(*arguments):
    """The command line, in this process."""
    return main(list(map(str, arguments)))


def refusal(capsys, *arguments):
    """The one line with which the command fails."""
    capsys.readouterr()
    assert lowp(*arguments) == 2
    out, err = capsys.readouterr()
    assert out == ""
    assert err.count("\n") == 1
    return err
