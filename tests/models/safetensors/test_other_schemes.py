"""Orders of groups, DeepSeek-V4, ModelOpt's mixtures, MXFP8 and ComfyUI. The tests pack codes
one by one, as each library's source does."""

import json
import pickle

import pytest
import torch
from checkpoints import values_of, write_folder
from gptq_layouts import COLUMNS, ROWS, gptq_folder, in_words, integer_layer
from model_files import lowp
from safetensors.torch import save_file

import lowp_sycl as lp
from lowp_sycl import nn

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def test_an_order_of_groups_is_followed_everywhere(tmp_path, device):
    weight, x = gptq_folder(tmp_path), torch.randn(3, COLUMNS)
    q = lp.load_checkpoint(tmp_path, device=device)["0.weight"]
    lp.save_safetensors(tmp_path / "again", {"q": q})
    for same in q, pickle.loads(pickle.dumps(q)), lp.load_safetensors(tmp_path / "again")["q"]:
        assert torch.equal(values_of(same), weight)
    assert torch.equal(values_of(q[3:9]), weight[3:9]) and torch.equal(values_of(q[4]), weight[4])
    assert torch.equal(values_of(lp.get_rows(q, [5, 1])), weight[[5, 1]])
    assert lp.error(weight.numpy(), q).noise == 0
    assert lp.error((x @ weight.T).numpy(), lp.linear(x.numpy(), q)).nmse < 1e-8
    gradient = torch.randn(3, ROWS)
    assert lp.error(gradient @ weight, lp.matmul(gradient, q)).nmse < 1e-12
    model = torch.nn.Sequential(torch.nn.Linear(COLUMNS, ROWS, bias=False))
    nn.load_weights(model, {"0.weight": q}).load_state_dict(model.state_dict())
    assert lp.error(x @ weight.T, model(x)).nmse < 1e-8
    with pytest.raises(lp.LowpValueError, match="GPTQ's order"):
        lp.set_rows(q, [0], x[:1].numpy())


def test_compressed_tensors_with_an_order_of_groups(tmp_path):
    codes, _, scales, groups, _ = integer_layer(4, 32, True)
    tensors = {"packed": in_words(codes.T, 4), "scale": scales.T, "g_idx": groups.int()}
    tensors["shape"] = torch.tensor([ROWS, COLUMNS])
    group = {
        "targets": ["Linear"],
        "weights": {"num_bits": 4, "group_size": 32, "actorder": "group"},
    }
    scheme = {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}
    write_folder(tmp_path, {f"a.weight_{name}": x for name, x in tensors.items()}, scheme)
    weight = ((codes - 8) * scales.float()[groups]).T
    assert torch.equal(values_of(lp.load_checkpoint(tmp_path)["a.weight"]), weight)


def under_exponents(values, height, width):
    exponents = torch.randint(120, 130, (-(-len(values) // height), values.shape[1] // width))
    spread = torch.exp2(exponents - 127.0).repeat_interleave(height, 0).repeat_interleave(width, 1)
    return exponents.byte(), values.float() * spread[: len(values)]


def test_deepseek_v4(tmp_path):
    dense, codes = torch.randn(130, 256).to(torch.float8_e4m3fn), torch.randint(16, (4, 64))
    scale, weight = under_exponents(dense, 128, 128)
    own_scale, expert = under_exponents(E2M1[codes], 1, 32)
    tensors = {"wq.weight": dense, "wq.scale": scale.view(torch.float8_e8m0fnu)}
    tensors["w1.weight"] = (codes[:, ::2] | codes[:, 1::2] << 4).byte().view(torch.int8)
    tensors |= {"w1.scale": own_scale.view(torch.float8_e8m0fnu), "hc.scale": torch.ones(3)}
    scheme = {"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]}
    model = lp.load_checkpoint(write_folder(tmp_path, tensors, scheme))
    assert set(model) == {"wq.weight", "w1.weight", "hc.scale"}
    assert torch.equal(values_of(model["wq.weight"]), weight)
    assert torch.equal(values_of(model["w1.weight"]), expert)


@pytest.mark.parametrize(
    ("scheme", "suffix"),
    [
        ({"quant_method": "mxfp8"}, "scale_inv"),
        ({"quant_method": "fp8", "weight_block_size": [1, 32]}, "scale_inv"),
        ({"quant_method": "modelopt", "quant_algo": "MXFP8"}, "scale"),
    ],
)
def test_mxfp8(tmp_path, scheme, suffix):
    codes = torch.randn(5, 64).to(torch.float8_e4m3fn)
    scale, weight = under_exponents(codes, 1, 32)
    write_folder(tmp_path, {"a.weight": codes, f"a.weight_{suffix}": scale}, scheme)
    q = lp.load_checkpoint(tmp_path)["a.weight"]
    assert q.format == "mxfp8_e4m3" and torch.equal(values_of(q), weight)


def test_modelopts_mixed_precision(tmp_path):
    wide, codes = torch.randn(3, 32).to(torch.float8_e4m3fn), torch.randint(16, (3, 16))
    tensors = {"a.weight": wide, "a.weight_scale": torch.tensor(0.5)}
    tensors["b.weight"] = (codes[:, ::2] | codes[:, 1::2] << 4).byte()
    tensors["b.weight_scale"] = torch.full((3, 1), 3.0).to(torch.float8_e4m3fn)
    tensors["b.weight_scale_2"] = torch.tensor(0.25)
    layers = {"a": {"quant_algo": "FP8"}, "b": {"quant_algo": "NVFP4", "group_size": 16}}
    scheme = {
        "quant_method": "modelopt",
        "quant_algo": "MIXED_PRECISION",
        "quantized_layers": layers,
    }
    model = lp.load_checkpoint(write_folder(tmp_path, tensors, scheme))
    assert torch.equal(values_of(model["a.weight"]), wide.float() / 2)
    assert torch.equal(values_of(model["b.weight"]), E2M1[codes] * 0.75)
    layers["b"]["quant_algo"] = "W4A8_AWQ"
    with pytest.raises(lp.LowpValueError, match="W4A8_AWQ"):
        lp.load_checkpoint(write_folder(tmp_path, tensors, scheme))


@pytest.mark.parametrize("suffix", ["scale_weight", "scale", "weight_scale"])
def test_scaled_fp8_with_no_config(tmp_path, capsys, suffix):
    codes, path = (100 * torch.randn(4, 32)).to(torch.float8_e4m3fn), tmp_path / "unet.safetensors"
    marks = {"scaled_fp8": torch.zeros(2).to(codes.dtype), "0.scale_input": torch.tensor(1.0)}
    save_file({"0.weight": codes, f"0.{suffix}": torch.tensor(2.0**-10), **marks}, path)
    weight = codes.float() / 1024
    assert list(lp.load_checkpoint(path)) == ["0.weight"]
    stored = {k: x for k, x in lp.load_safetensors(path).items() if k not in marks}
    for tensors in lp.load_checkpoint(path), stored:
        model = torch.nn.Sequential(torch.nn.Linear(32, 4, bias=False))
        assert torch.equal(nn.load_weights(model, tensors)[0].weight.dequantize(), weight)
    assert lowp("compare", path, "--formats", "q4_0", "--output", "json") == 0
    (row,) = json.loads(capsys.readouterr().out)["formats"][0]["tensors"]
    assert row["max_abs_error"] == lp.error(weight, lp.quantize(weight, "q4_0")).max_abs_error
