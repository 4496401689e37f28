"""lp.load_checkpoint. The compressed-tensors package and transformers are the references."""

import json

import numpy as np
import pytest
import torch
from checkpoints import values_of, write_folder
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.format import infer_module_format
from compressed_tensors.quantization import (
    QuantizationArgs,
    QuantizationScheme,
    preset_name_to_scheme,
)
from model_files import lowp, refusal

import lowp_sycl as lp
from lowp_sycl.models import values

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def preset(name, targets=("Linear",)):
    return preset_name_to_scheme(name, list(targets))


def custom(storage=None, **weights):
    return QuantizationScheme(
        targets=["Linear"], weights=QuantizationArgs(**weights), format=storage
    )


def compressed(scheme, shape=(12, 256), module="a", dtype=torch.float32):
    """A module's tensors as the package stores them, and the values that it reads from them."""
    args, (rows, columns) = scheme.weights, shape
    scheme.format = scheme.format or infer_module_format(torch.nn.Linear, scheme).value
    height, width = args.block_structure or (1, args.group_size or columns)
    scales = (1,) if args.strategy == "tensor" else (-(-rows // height), -(-columns // width))
    state = {"weight": torch.randn(shape), "weight_scale": (0.1 + torch.rand(scales)).to(dtype)}
    if args.scale_dtype == torch.uint8:
        state["weight_scale"] = torch.exp2(torch.randint(-3, 1, scales).float())
    if args.strategy == "tensor_group":
        state["weight_scale"] = (4 * state["weight_scale"]).to(torch.float8_e4m3fn).float()
        state["weight_global_scale"] = torch.tensor([4.0])
    if not args.symmetric:
        state["weight_zero_point"] = torch.randint(-8, 8, scales, dtype=torch.int8)
    compressor = BaseCompressor.get_value_from_registry(scheme.format)
    stored = compressor.compress(state, scheme)
    wide = {k: x.float() if x.dtype == dtype else x for k, x in stored.items()}
    wanted = compressor.decompress(wide, scheme)["weight"].float()
    return {f"{module}.{name}": x for name, x in stored.items()}, wanted


def config_of(*schemes, **more):
    groups = {f"group_{k}": json.loads(s.model_dump_json()) for k, s in enumerate(schemes)}
    storage = schemes[0].format if len(schemes) == 1 else "mixed-precision"
    return {
        "quant_method": "compressed-tensors",
        "format": storage,
        "config_groups": groups,
        **more,
    }


@pytest.mark.parametrize(
    ("scheme", "shape", "name", "block_size"),
    [
        (preset("FP8"), (12, 256), "float8_e4m3fn", None),
        (preset("FP8_DYNAMIC"), (12, 256), "float8_e4m3fn", None),
        (preset("FP8_BLOCK"), (130, 200), "float8_e4m3fn", (128, 128)),
        (preset("W8A8"), (12, 256), "int8", None),
        (custom(num_bits=8, strategy="channel"), (5, 30), "int8", None),
        (custom(num_bits=8, group_size=16, symmetric=False), (5, 32), "int8", 16),
        (preset("W4A16"), (12, 256), "int4", 128),
        (preset("W4A16_ASYM"), (13, 256), "int4", 128),
        (custom(num_bits=4, strategy="channel", symmetric=False), (9, 13), "int4", None),
        (custom(num_bits=4, symmetric=False), (3, 10), "int4", None),
        (custom("int-quantized", num_bits=4, group_size=5, symmetric=False), (3, 15), "int4", 5),
        (preset("NVFP4A16"), (12, 64), "nvfp4", 16),
        (preset("MXFP4A16"), (12, 64), "mxfp4", 32),
        (preset("MXFP8A16"), (12, 64), "mxfp8_e4m3", 32),
    ],
)
def test_compressed_tensors(tmp_path, scheme, shape, name, block_size):
    tensors, wanted = compressed(scheme, shape, dtype=torch.bfloat16)
    others = {"a.bias": torch.ones(3), "head.weight": torch.ones(2, 2)}
    activations = {"a.input_scale": torch.ones(1), "attn.k_scale": torch.ones(1)}
    write_folder(tmp_path, tensors | others | activations, config_of(scheme, ignore=["head"]))
    model = lp.load_checkpoint(tmp_path)
    assert set(model) == {"a.weight", *others}
    q = model["a.weight"]
    assert (q.format, q.shape, q.block_size) == (name, shape, block_size)
    assert torch.equal(values_of(q), wanted)
    assert set(lp.load_safetensors(tmp_path)) == {*tensors, *others, *activations}


def test_each_module_gets_the_scheme_of_its_most_specific_target(tmp_path):
    schemes = {
        "x.attn": preset("W4A16"),
        "x.mlp.up": preset("FP8_DYNAMIC", ["re:.*mlp"]),
        "x.mlp.down": preset("NVFP4A16", ["x.mlp.down"]),
        **dict.fromkeys(["x.embed_tokens", "shared", "w"], preset("W8A16", ["Embedding"])),
    }
    made = {module: compressed(scheme, module=module) for module, scheme in schemes.items()}
    tensors = {name: x for stored, _ in made.values() for name, x in stored.items()}
    model = lp.load_checkpoint(write_folder(tmp_path, tensors, config_of(*schemes.values())))
    for module, (_, wanted) in made.items():
        assert torch.equal(values_of(model[f"{module}.weight"]), wanted)


def test_parts_that_change_nothing_are_taken(tmp_path):
    """Old releases of the package store them, and keep their config under another key."""
    scheme = preset("W4A16")
    tensors, wanted = compressed(scheme)
    tensors["a.weight_g_idx"] = torch.arange(256, dtype=torch.int32) // 128
    tensors["a.weight_zero_point"] = torch.zeros(12, 2, dtype=torch.int8)
    config = config_of(scheme, sparsity_config={"format": "dense"}, transform_config={})
    config["config_groups"]["group_0"]["weights"]["actorder"] = "weight"
    model = lp.load_checkpoint(write_folder(tmp_path, tensors, compression_config=config))
    assert list(model) == ["a.weight"]
    assert model["a.weight"].zero_point is None
    assert torch.equal(values_of(model["a.weight"]), wanted)


@pytest.mark.parametrize(
    ("config", "weights", "tensors", "message"),
    [
        ({"quant_method": "gptq", "format": "marlin"}, {}, {}, "GPTQ in the layout marlin"),
        (
            {"quant_method": "awq", "version": "gemv", "format": None},
            {},
            {},
            "AWQ in the layout gemv",
        ),
        ({"quant_method": "gptq", "format": "gptq"}, {}, {}, "no place for it"),
        ({"quant_method": "bitsandbytes"}, {}, {}, "bitsandbytes"),
        ({"quant_method": None}, {}, {}, "no quant_method"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, {}, {}, "ModelOpt's NVFP4_AWQ"),
        ({"format": "marlin-24"}, {}, {}, "format marlin-24"),
        ({"sparsity_config": {"format": "sparse-24-bitmask"}}, {}, {}, "sparse-24-bitmask"),
        ({"transform_config": {"config_groups": {"u": {}}}}, {}, {}, "transform_config"),
        ({"config_groups": {"W4A16": ["Linear"]}}, {}, {}, "preset W4A16"),
        ({"config_groups": 3}, {}, {}, "malformed"),
        ({"ignore": ["re:("]}, {}, {}, "malformed"),
        ({"ignore": ["re:a$"]}, {}, {}, "config.json ignores"),
        ({}, {"num_bits": 3}, {}, "int3"),
        ({}, {"type": "codebook"}, {}, "codebook4"),
        ({}, {"group_size": "128"}, {}, "group_size must be a whole number"),
        ({}, {"num_bits": 8}, {}, r"a.weight_packed' is int32 of shape \(12, 32\)"),
        ({}, {"group_size": 64}, {}, r"needs .* of shape \(12, 4\)"),
        ({}, {"symmetric": False}, {}, "a.weight_zero_point' is missing"),
        (
            {},
            {},
            {"a.weight_g_idx": torch.arange(256, dtype=torch.int32) % 3},
            "each group 128 columns",
        ),
        ({}, {}, {"a.weight_scale": None}, "its scales are missing"),
        ({}, {}, {"a.weight_shape": torch.tensor([-1, 256])}, "no shape"),
        ({}, {}, {"a.weight": torch.ones(12, 256)}, "saved uncompressed"),
        ({}, {}, {"a.pre_quant_scale": torch.ones(256)}, "no place for it"),
        ({}, {}, {"b.weight": torch.ones(2, 2, dtype=torch.int8)}, "its scales are missing"),
    ],
)
def test_what_would_be_misread_is_refused(tmp_path, config, weights, tensors, message):
    scheme = preset("W4A16")
    stored = {k: x for k, x in (compressed(scheme)[0] | tensors).items() if x is not None}
    quantization = config_of(scheme)
    quantization["config_groups"]["group_0"]["weights"] |= weights
    with pytest.raises(lp.LowpValueError, match=message):
        lp.load_checkpoint(write_folder(tmp_path, stored, quantization | config))


def test_a_folder_without_a_scheme(tmp_path):
    write_folder(tmp_path, {"a.weight": torch.ones(2, 2)})
    assert values_of(lp.load_checkpoint(tmp_path)["a.weight"]).tolist() == [[1, 1], [1, 1]]
    (tmp_path / "config.json").write_text("{")
    with pytest.raises(lp.LowpValueError, match=r"config\.json is not valid JSON"):
        lp.load_checkpoint(tmp_path)
    write_folder(tmp_path, compressed(preset("W4A16"))[0])
    with pytest.raises(lp.LowpValueError, match="no quantization_config"):
        lp.load_checkpoint(tmp_path)
    with pytest.raises(FileNotFoundError):
        lp.load_checkpoint(tmp_path / "absent")


def block_fp8(shape, scale_type=torch.float32):
    codes = torch.randn(shape).to(torch.float8_e4m3fn)
    scale = torch.rand(*shape[:-2], -(-shape[-2] // 128), -(-shape[-1] // 128)).to(scale_type)
    spread = scale.float().repeat_interleave(128, -2).repeat_interleave(128, -1)
    return codes, scale, codes.float() * spread[..., : shape[-2], : shape[-1]]


BLOCK_FP8 = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}


@pytest.mark.parametrize("scale_type", [torch.float32, torch.bfloat16, torch.float8_e8m0fnu])
@pytest.mark.parametrize(("name", "shape"), [("a.weight", (200, 300)), ("up_proj", (2, 130, 128))])
def test_block_fp8(tmp_path, name, shape, scale_type):
    codes, scale, wanted = block_fp8(shape, scale_type)
    write_folder(tmp_path, {name: codes, f"{name}_scale_inv": scale}, BLOCK_FP8)
    assert torch.equal(values_of(lp.load_checkpoint(tmp_path)[name]), wanted)


@pytest.mark.parametrize(
    "config", [{"quant_method": "fp8"}, {"quant_method": "modelopt", "quant_algo": "FP8"}]
)
def test_fp8_under_one_scale(tmp_path, config):
    codes = torch.randn(3, 5).to(torch.float8_e4m3fn)
    write_folder(tmp_path, {"a.weight": codes, "a.weight_scale": torch.tensor(0.25)}, config)
    assert torch.equal(values_of(lp.load_checkpoint(tmp_path)["a.weight"]), codes.float() / 4)


@pytest.mark.parametrize("own_file", [False, True])
def test_modelopt_nvfp4(tmp_path, own_file):
    codes, scale = torch.randint(16, (3, 32)), torch.rand(3, 2).to(torch.float8_e4m3fn)
    tensors = {"a.weight": (codes[:, ::2] | codes[:, 1::2] << 4).byte(), "a.weight_scale": scale}
    tensors |= {"a.weight_scale_2": torch.tensor(0.3), "a.input_scale": torch.tensor(9.0)}
    scheme = {"quant_algo": "NVFP4", "group_size": 16}
    write_folder(tmp_path, tensors, None if own_file else {"quant_method": "modelopt", **scheme})
    if own_file:
        (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": scheme}))
    model = lp.load_checkpoint(tmp_path)
    assert list(model) == ["a.weight"]
    wanted = E2M1[codes] * scale.float().repeat_interleave(16, 1) * torch.tensor(0.3)
    assert torch.equal(values_of(model["a.weight"]), wanted)


def test_gpt_oss(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    blocks, scales = torch.randint(256, (2, 5, 3, 16)), torch.randint(120, 130, (2, 5, 3))
    tensors = {"e.down_proj_blocks": blocks.byte(), "e.down_proj_scales": scales.byte()}
    q = lp.load_checkpoint(write_folder(tmp_path, tensors, {"quant_method": "mxfp4"}))
    assert list(q) == ["e.down_proj.weight"]
    wanted = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).transpose(1, 2)
    assert torch.equal(values_of(q["e.down_proj.weight"]), wanted)


@pytest.mark.parametrize("kind", ["W4A16_ASYM", "NVFP4A16", "block fp8"])
def test_compare_measures_the_decoded_weights(tmp_path, capsys, monkeypatch, kind):
    monkeypatch.setattr(values, "CHUNK_ELEMENTS", 256 * 50)
    if kind == "block fp8":
        codes, scale, wanted = block_fp8((200, 256))
        write_folder(tmp_path, {"a.weight": codes, "a.weight_scale_inv": scale}, BLOCK_FP8)
    else:
        tensors, wanted = compressed(scheme := preset(kind), (200, 256))
        write_folder(tmp_path, tensors, config_of(scheme))
    x = np.asarray(wanted)
    for path, name in (tmp_path, "int4:32"), (tmp_path / "model.safetensors", "int4:25x64"):
        assert lowp("compare", path, "--formats", name, "--output", "json") == 0
        out, err = capsys.readouterr()
        assert "measured against its decoded weights" in err
        report = json.loads(out)
        assert (report["weights"], report["kept"], report["left_out"]) == (x.size, [], [])
        snr = lp.error(x, lp.quantize(x, name, scale_mode="signed")).snr_db
        assert report["formats"][0]["snr_db"] == pytest.approx(snr)


def test_compare_refuses_an_unknown_scheme(tmp_path, capsys):
    write_folder(tmp_path, {"head.weight": torch.ones(2, 32)}, {"quant_method": "hqq"})
    assert "HQQ" in refusal(capsys, "compare", tmp_path)


@pytest.mark.parametrize("pattern", ["a{99999999999}", "(" * 600 + ")" * 600, "(.*)*(.*)*x$"])
def test_a_pattern_that_cannot_be_matched_is_refused(tmp_path, pattern):
    name = "model.layers.0.self_attn.q_proj.weight"
    tensors = {name: torch.ones(2, 4).char(), f"{name}_scale": torch.ones(1)}
    group = {"targets": ["Linear"], "weights": {"num_bits": 8}}
    config = {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}
    with pytest.raises(lp.LowpValueError, match=r"the pattern .* cannot be used"):
        lp.load_checkpoint(write_folder(tmp_path, tensors, {**config, "ignore": [f"re:{pattern}"]}))
