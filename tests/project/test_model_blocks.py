"""One decoder block each of Gemma 2, gpt-oss and Qwen3-MoE, from a token to the next one, as a
recording of lp's ops. transformers computes the same."""

import functools
import math

import numpy as np
import pytest
import torch
import transformers

import lowp_sycl as lp

VOCABULARY, WIDTH, HEADS, KV_HEADS, HEAD_SIZE = 3000, 64, 4, 2, 32
WINDOW, TOKENS, EXPERTS, USED, TOP, TEMPERATURE = 4, 12, 8, 3, 40, 4.0
SIZES = {"vocab_size": VOCABULARY, "hidden_size": WIDTH, "intermediate_size": 96}
SIZES |= {"num_hidden_layers": 1, "num_attention_heads": HEADS, "num_key_value_heads": KV_HEADS}
SIZES |= {"head_dim": HEAD_SIZE}
SLIDING = {"sliding_window": WINDOW, "layer_types": ["sliding_attention"]}


class Block:
    """What the three share. Weights have transformers' names, without the prefixes."""

    def __init__(self, model):
        self.config = model.config
        self.w = {}
        for name, x in model.state_dict().items():
            name = name.removeprefix("model.").removeprefix("layers.0.").removesuffix(".weight")
            self.w[name] = lp.asarray(self.loaded(name, x).contiguous().numpy())
        self.caches = [lp.zeros((KV_HEADS, TOKENS, HEAD_SIZE), "float32") for _ in "kv"]
        self.rotary = {"base": self.config.rope_parameters["rope_theta"], "neox": True}

    def loaded(self, name, x):
        return x

    def norm(self, x, name):
        return lp.rms_norm(x, self.w[name], eps=self.config.rms_norm_eps)

    def linear(self, x, name):
        return lp.linear(x, self.w[name], self.w.get(f"{name}.bias"))

    def attention(self, x, position, length, **options):
        q, k, v = (self.linear(x, f"self_attn.{n}_proj").reshape(1, -1, HEAD_SIZE) for n in "qkv")
        if "self_attn.q_norm" in self.w:
            q, k = self.norm(q, "self_attn.q_norm"), self.norm(k, "self_attn.k_norm")
        q, k = (lp.rope(y, position, **self.rotary) for y in (q, k))
        for cache, new in zip(self.caches, (k, v), strict=True):
            lp.set_rows(cache, position, new.swapaxes(0, 1))
        mixed = lp.attention(q.swapaxes(0, 1), *self.caches, causal=True, length=length, **options)
        return self.linear(mixed.reshape(1, -1), "self_attn.o_proj")


class Gemma2(Block):
    settings = transformers.Gemma2Config(
        **SIZES,
        **SLIDING,
        query_pre_attn_scalar=24,
        attn_logit_softcapping=2.0,
        final_logit_softcapping=5.0,
    )

    def loaded(self, name, x):
        return x + 1 if name.endswith("norm") else x

    def logits(self, token, *where):
        c = self.config
        x = lp.get_rows(self.w["embed_tokens"], token) * math.sqrt(WIDTH)
        options = {"scale": c.query_pre_attn_scalar**-0.5, "softcap": c.attn_logit_softcapping}
        h = self.attention(self.norm(x, "input_layernorm"), *where, window=WINDOW, **options)
        x = x + self.norm(h, "post_attention_layernorm")
        h = self.norm(x, "pre_feedforward_layernorm")
        h = lp.geglu(self.linear(h, "mlp.gate_proj"), self.linear(h, "mlp.up_proj"))
        x = x + self.norm(self.linear(h, "mlp.down_proj"), "post_feedforward_layernorm")
        cap = c.final_logit_softcapping
        return lp.tanh(self.linear(self.norm(x, "norm"), "lm_head") / cap) * cap


class GptOss(Block):
    settings = transformers.GptOssConfig(
        **SIZES, **SLIDING, num_local_experts=EXPERTS, num_experts_per_tok=USED
    )

    def __init__(self, model):
        """Its YaRN, unlike ggml's, does not round the ramp's ends, so it is given as factors."""
        super().__init__(model)
        yarn, pairs = self.config.rope_parameters, HEAD_SIZE // 2
        assert yarn["rope_type"] == "yarn" and not yarn["truncate"]
        turns = 2 * np.pi * np.array([yarn["beta_fast"], yarn["beta_slow"]])
        ends = np.log(yarn["original_max_position_embeddings"] / turns) / np.log(yarn["rope_theta"])
        scales = np.interp(np.arange(pairs) / pairs, ends, [1, 1 / yarn["factor"]])
        self.rotary["freq_factors"] = lp.asarray(1 / scales, "float32")
        self.rotary["attn_factor"] = 1 + 0.1 * math.log(yarn["factor"])

    def loaded(self, name, x):
        return x.mT if name.startswith("mlp.experts") and x.ndim == 3 else x

    def experts(self, x, name, chosen):
        bias = lp.get_rows(self.w[f"mlp.experts.{name}_bias"], chosen)
        return lp.linear(x, self.w[f"mlp.experts.{name}"], bias, experts=chosen)

    def logits(self, token, *where):
        x = lp.get_rows(self.w["embed_tokens"], token)
        options = {"window": WINDOW, "sinks": self.w["self_attn.sinks"]}
        x = x + self.attention(self.norm(x, "input_layernorm"), *where, **options)
        h = self.norm(x, "post_attention_layernorm")
        scores, chosen = lp.top_k(self.linear(h, "mlp.router"), USED)
        h = self.experts(h, "gate_up_proj", chosen)
        h = self.experts(lp.swiglu_oai(h[..., ::2], h[..., 1::2]), "down_proj", chosen)
        x = x + (lp.softmax(scores)[:, None] @ h)[:, 0]
        return self.linear(self.norm(x, "norm"), "lm_head")


class Qwen3Moe(Block):
    settings = transformers.Qwen3MoeConfig(
        **SIZES,
        num_experts=EXPERTS,
        num_experts_per_tok=USED,
        moe_intermediate_size=32,
        norm_topk_prob=True,
    )

    def logits(self, token, *where):
        x = lp.get_rows(self.w["embed_tokens"], token)
        x = x + self.attention(self.norm(x, "input_layernorm"), *where)
        h = self.norm(x, "post_attention_layernorm")
        weights, chosen = lp.top_k(lp.softmax(self.linear(h, "mlp.gate")), USED)
        weights = weights / (weights @ lp.full((USED, 1), 1, "float32"))
        h = lp.swiglu(lp.linear(h, self.w["mlp.experts.gate_up_proj"], experts=chosen))
        h = lp.linear(h, self.w["mlp.experts.down_proj"], experts=chosen)
        x = x + (weights[:, None] @ h)[:, 0]
        return self.linear(self.norm(x, "norm"), "lm_head")


@functools.cache
def random_model(block):
    """Weights so large that the softcaps, the sinks and swiglu's limit all count."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        block.settings, attn_implementation="eager", experts_implementation="eager"
    )
    for name, x in model.requires_grad_(False).named_parameters():
        x.normal_(
            1 if "norm" in name else 0, 3 if "sinks" in name else 0.3 if "mlp" in name else 0.15
        )
    return model.eval()


def sampled(logits, noise):
    """Top-k sampling by the Gumbel-max trick. get_rows reads floats, which hold the ids exactly."""
    values, ids = lp.top_k(logits, TOP)
    choice = lp.argmax(values / TEMPERATURE + noise)
    return lp.get_rows(lp.cast(ids, "float32").reshape(TOP, 1), choice)[0]


@pytest.mark.parametrize("block", [Gemma2, GptOss, Qwen3Moe])
def test_a_replayed_block_generates_what_transformers_does(block, shape):
    model = random_model(block)
    ours, gumbel = block(model), np.random.default_rng(0).gumbel(size=(TOKENS, TOP)).astype("f4")
    token, count, noise = lp.full(1, 7, "int32"), lp.zeros(1, "float32"), lp.asarray(gumbel)
    # The step feeds itself: nothing comes from the host between replays.
    with lp.record() as step:
        position = lp.cast(count, "int32")
        length = lp.cast(lp.add(count, 1, out=count), "int32")
        logits = ours.logits(token, position, length)
        likeliest = lp.argmax(logits)
        lp.cast(sampled(logits, lp.get_rows(noise, position)), "int32", out=token)

    tokens = [7]
    for k in range(TOKENS):
        if k:
            step()
        theirs = model(torch.tensor([tokens])).logits[0, -1]
        np.testing.assert_allclose(lp.asnumpy(logits)[0], theirs, atol=1e-4)
        values, ids = theirs.topk(TOP)
        tokens.append(int(ids[(values / TEMPERATURE + torch.from_numpy(gumbel[k])).argmax()]))
        assert (likeliest.item(), token.item()) == (theirs.argmax(), tokens[-1])
    assert len(set(tokens)) > WINDOW
