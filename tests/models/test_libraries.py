"""Folders of libraries other than transformers: each loads the output, or gets another route."""

import numpy as np
import peft
import pytest
import torch
import transformers
from checkpoints import save_with_tokenizer, tiny_llama, write_folder
from model_files import lowp, refusal

import lowp_sycl as lp
from lowp_sycl import nn


@pytest.fixture
def fails(tmp_path, capsys):
    def fails(folder, *options):
        line = refusal(capsys, "quantize", folder, tmp_path / "out", "int8", *options)
        assert not (tmp_path / "out").exists()
        return line

    return fails


@pytest.fixture
def encoder(tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "vocab_size": 96, "initializer_range": 0.2}
    config = transformers.BertConfig(**sizes, num_hidden_layers=1, num_attention_heads=2)
    folder = save_with_tokenizer(transformers.BertModel(config), tmp_path / "bert")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, pad_token="w0")
    tokenizer.save_pretrained(folder)
    return folder


@pytest.mark.parametrize(("name", "snr_db"), [("int8", 30), ("nvfp4", 10)])
def test_sentence_transformers_encodes_with_the_output(encoder, tmp_path, name, snr_db):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.base.modules import Dense

    model = SentenceTransformer(str(encoder))
    model.append(Dense(64, 16))
    model.save(str(tmp_path / "saved"), create_model_card=False)
    for source in encoder, tmp_path / "saved":
        out = source.with_suffix(".out")
        assert lowp("quantize", source, out, name) == 0
        expected, found = (
            SentenceTransformer(str(folder)).encode(["w1 w2 w3", "w40"]) for folder in (source, out)
        )
        assert snr_db < lp.error(expected, np.asarray(found, np.float32)).snr_db < 100


def test_sentence_transformers_takes_only_one_format(encoder, fails):
    (encoder / "modules.json").write_text('[{"path": ""}]')
    assert "use int8 without --tensor-type" in fails(encoder, "--tensor-type=pooler=int4:32")


def test_a_router_is_refused_and_the_route_works(encoder, tmp_path, fails):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.base.modules import Router

    routes = (list(SentenceTransformer(str(encoder))) for _ in range(2))
    folder = str(tmp_path / "router")
    SentenceTransformer(modules=[Router.for_query_document(*routes)]).save(
        folder, create_model_card=False
    )
    line = fails(folder)
    assert "a Router" in line and "nn.quantize_model" in line

    model, again = SentenceTransformer(folder), SentenceTransformer(folder)
    expected = model.encode_query(["w1 w2 w3"])
    for route in model[0].sub_modules.values():
        nn.quantize_model(route[0], "int8")
    lp.save_safetensors(tmp_path / "router.safetensors", model.state_dict())
    nn.load_weights(again, lp.load_safetensors(tmp_path / "router.safetensors"))
    assert 30 < lp.error(expected, again.encode_query(["w1 w2 w3"])).snr_db < 100


def test_diffusers_is_refused_and_the_route_works(tmp_path, fails):
    import diffusers

    torch.manual_seed(0)
    sizes = {"num_attention_heads": 2, "attention_head_dim": 16, "num_layers": 1, "sample_size": 4}
    diffusers.DiTTransformer2DModel(**sizes).save_pretrained(folder := tmp_path / "dit")
    model, again = (diffusers.DiTTransformer2DModel.from_pretrained(folder) for _ in range(2))
    diffusers.DDPMPipeline(model, diffusers.DDPMScheduler()).save_pretrained(tmp_path / "pipeline")
    for source in folder, tmp_path / "pipeline":
        line = fails(source)
        assert "of diffusers" in line and "nn.quantize_model" in line

    inputs = torch.randn(1, 4, 4, 4), torch.tensor([3]), torch.tensor([1])
    expected = model(*inputs).sample.detach()
    nn.quantize_model(model, "int8", skip=["pos_embed"])
    lp.save_safetensors(tmp_path / "dit.safetensors", model.state_dict())
    nn.load_weights(again, lp.load_safetensors(tmp_path / "dit.safetensors"))
    found = again(*inputs).sample.detach()
    assert torch.equal(found, model(*inputs).sample)
    assert 30 < lp.error(expected, found).snr_db < 100


def test_an_adapter_is_refused_and_the_route_works(tmp_path, fails):
    tiny_llama().save_pretrained(tmp_path / "with_base")
    model = peft.get_peft_model(tiny_llama(), peft.LoraConfig(target_modules=["q_proj"]))
    for folder in tmp_path / "alone", tmp_path / "with_base":
        model.save_pretrained(folder)
        assert "merge_and_unload" in fails(folder)
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    assert lowp("quantize", tmp_path / "merged", tmp_path / "out", "int8") == 0


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"architecture": "vit_tiny_patch16_224", "pretrained_cfg": {}}, "a model of timm"),
        ({"d_model": 32, "n_layer": 1}, "another library's model"),
        ({"model_type": "novel"}, "another library's model"),
    ],
)
def test_other_libraries_are_refused(tmp_path, fails, config, cause):
    line = fails(write_folder(tmp_path / "in", {"mlp.fc1.weight": torch.ones(4, 32)}, **config))
    assert cause in line and "nn.quantize_model" in line


def test_a_folder_with_only_bin_files(tmp_path, fails):
    tiny_llama().config.save_pretrained(tmp_path / "in")
    (tmp_path / "in" / "pytorch_model.bin").touch()
    assert "save_pretrained" in fails(tmp_path / "in")
