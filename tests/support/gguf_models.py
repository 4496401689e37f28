"""Tiny random models in GGUF, under llama.cpp's names and shapes, and llama.cpp's logits for them.

Nothing here knows how transformers holds a model.
"""

import zlib

import gguf
import numpy as np
import tokenizers
from model_files import Type, _finish, llama, read_tensors

WIDTH, HEADS, SHARED, HEAD, INNER, EXPERTS, TOKENS = 64, 4, 2, 16, 96, 4, 260
PROMPT = "The quick brown fox jumps over the lazy dog."
BYTES = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
VOCABULARY = {
    "tokenizer.ggml.model": "gpt2",
    "tokenizer.ggml.pre": "gpt-2",
    "tokenizer.ggml.tokens": ["<|endoftext|>", "<|im_start|>", "<|im_end|>", *BYTES, "he"],
    "tokenizer.ggml.token_type": [3] * 3 + [1] * 257,
    "tokenizer.ggml.merges": ["h e"],
    "tokenizer.ggml.bos_token_id": 0,
    "tokenizer.ggml.eos_token_id": 0,
    "tokenizer.chat_template": (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    ),
}


def norms(names, size=WIDTH, bias=False):
    return {
        f"{n}.{kind}": (size,) for n in names.split() for kind in ["weight", "bias"][: 1 + bias]
    }


def linears(bias=False, **shapes):
    biases = {f"{name}.bias": shape[:-1] for name, shape in shapes.items() if bias}
    return {f"{name}.weight": shape for name, shape in shapes.items()} | biases


def attention(head=HEAD, bias=False, shared=SHARED, heads=HEADS):
    keys = (shared * head, WIDTH)
    inputs = linears(bias, attn_q=(heads * head, WIDTH), attn_k=keys, attn_v=keys)
    return inputs | linears(attn_output=(WIDTH, heads * head))


def fused(shared, bias=False):
    return linears(bias, attn_qkv=(WIDTH + 2 * shared * HEAD, WIDTH), attn_output=(WIDTH, WIDTH))


def ffn(end="", size=INNER, bias=False, gated=True):
    stack = (EXPERTS,) * (end == "_exps")
    inputs = {f"ffn_{name}{end}": (*stack, size, WIDTH) for name in ["up", "gate"][: 1 + gated]}
    return linears(bias, **inputs, **{f"ffn_down{end}": (*stack, WIDTH, size)})


def experts(size=INNER, bias=False):
    return ffn("_exps", size, bias) | linears(bias, ffn_gate_inp=(EXPERTS, WIDTH))


def head_norms(size):
    return norms("attn_q_norm attn_k_norm", size)


def head_size(size, end=""):
    return {f"attention.key_length{end}": size, f"attention.value_length{end}": size}


NORMS, LAYER_NORMS = norms("attn_norm ffn_norm"), norms("attn_norm ffn_norm", bias=True)
POST_NORMS = norms("post_attention_norm post_ffw_norm")
FLAT_NORMS = norms("attn_q_norm") | norms("attn_k_norm", SHARED * HEAD)
OUTPUT_BIAS = {"attn_output.bias": (WIDTH,)}
LLAMA = NORMS | attention() | ffn()
GEMMA = NORMS | POST_NORMS | attention(32) | ffn()
GPT2 = LAYER_NORMS | fused(HEADS, True) | ffn(bias=True, gated=False)
TIED = norms("output_norm")
UNTIED = TIED | linears(output=(TOKENS, WIDTH))
BIASED = UNTIED | norms("output_norm", bias=True)
# Large enough to change the logits.
RMS_EPS, EPS = "attention.layer_norm_rms_epsilon", 0.03
LAYER_NORM = {RMS_EPS: None, "attention.layer_norm_epsilon": EPS}
NO_ROPE = {"rope.freq_base": None, "attention.head_count_kv": None}
MOE = {"expert_count": EXPERTS, "expert_used_count": 2}
NARROW_MOE = MOE | {"expert_feed_forward_length": 32}
WINDOW = {"attention.sliding_window": 8}
HALF_ROTARY = {"rope.dimension_count": HEAD // 2}
YARN = {
    "rope.scaling.type": "yarn",
    "rope.scaling.factor": 4.0,
    "rope.scaling.original_context_length": 256,
}
LINEAR = {"rope.scaling.type": "linear", "rope.scaling.factor": 4.0}
LONGROPE = {"rope.scaling.original_context_length": 16, "rope.scaling.attn_factor": 1.2}
PHI3 = NORMS | fused(SHARED) | linears(ffn_up=(2 * INNER, WIDTH), ffn_down=(WIDTH, INNER))
FALCON = norms("attn_norm", bias=True) | ffn(gated=False)
MAMBA = (
    norms("attn_norm")
    | linears(ssm_in=(256, WIDTH), ssm_x=(64, 128), ssm_out=(WIDTH, 128))
    | linears(True, ssm_conv1d=(128, 4), ssm_dt=(128, 32))
    | {"ssm_a": (128, 16), "ssm_d": (128,)}
)
SSM = {"ssm.conv_kernel": 4, "ssm.inner_size": 128, "ssm.state_size": 16, "ssm.time_step_rank": 32}
SSM |= NO_ROPE | {"attention.head_count": 0, "feed_forward_length": 0}
SHORTCONV = {"shortconv.conv": (WIDTH, 3), "shortconv.in_proj": (3 * WIDTH, WIDTH)}
SHORTCONV = linears(**SHORTCONV, **{"shortconv.out_proj": (WIDTH, WIDTH)})
GEMMA4_KEYS = WINDOW | head_size(32) | head_size(16, "_swa") | {"rope.freq_base_swa": 100.0}
GEMMA4_KEYS |= {"block_count": 4, "attention.sliding_window_pattern": [True, False] * 2}
GEMMA4_KEYS |= {"rope.dimension_count": 32, "rope.dimension_count_swa": 16}
GEMMA4_ROPE = {"rope_freqs.weight": np.float32([1] * 4 + [1e30] * 12)}
PER_LAYER = linears(inp_gate=(32, WIDTH), proj=(WIDTH, 32)) | norms("post_norm")
NO_KEYS = {"attn_k.weight": None, "attn_v.weight": None}
GEMMA4_MOE = (
    norms("pre_ffw_norm_2 post_ffw_norm_1 post_ffw_norm_2")
    | linears(ffn_gate_inp=(EXPERTS, WIDTH), ffn_down_exps=(EXPERTS, WIDTH, 32))
    | linears(ffn_gate_up_exps=(EXPERTS, 64, WIDTH))
    | {"ffn_gate_inp.scale": (WIDTH,), "ffn_down_exps.scale": (EXPERTS,)}
)


def gemma4(head, shared=SHARED, size=INNER):
    layer = NORMS | POST_NORMS | attention(head, shared=shared) | head_norms(head) | ffn(size=size)
    return layer | {"layer_output_scale.weight": (1,)}


def factors(*names, pairs=HEAD // 2):
    """Different for each name and each frequency."""
    steps = np.arange(pairs, dtype="f4")
    return {f"rope_{name}.weight": 1 + steps * (k + 1) for k, name in enumerate(names)}


#: By "architecture variant": the keys, a layer's tensors or a list of such, and the other tensors.
#: A key of None, or a tensor, is left out.
MODELS = {
    "llama": ({}, LLAMA, UNTIED),
    "llama tied, with defaults": (NO_ROPE, NORMS | attention(shared=HEADS) | ffn(), TIED),
    "llama wide heads": (head_size(32), NORMS | attention(32) | ffn(), UNTIED),
    "llama 6 heads": (
        head_size(16) | {"attention.head_count": 6},
        NORMS | attention(heads=6) | ffn(),
        UNTIED,
    ),
    "llama biases": ({}, NORMS | attention(bias=True) | ffn(bias=True), UNTIED),
    "llama fused": ({}, NORMS | fused(SHARED, True) | ffn(), UNTIED),
    "llama linear": (LINEAR, LLAMA, UNTIED),
    "llama early linear": ({"rope.scale_linear": 2.0}, LLAMA, UNTIED),
    "llama unscaled": (LINEAR | {"rope.scaling.type": "none"}, LLAMA, UNTIED),
    "llama yarn": (YARN | {"rope.scaling.attn_factor": 0.8}, LLAMA, UNTIED),
    "llama 3": ({}, LLAMA, UNTIED | factors("freqs")),
    "llama 3 linear": (LINEAR, LLAMA, UNTIED | factors("freqs")),
    "llama mixtral": (MOE, NORMS | attention() | experts(), UNTIED),
    "mistral3": (
        YARN
        | {"rope.scaling.original_context_length": 16, "attention.temperature_scale": 0.3}
        | {"rope.scaling.yarn_log_multiplier": 1.0},
        LLAMA,
        UNTIED,
    ),
    "smollm3": ({"block_count": 4}, LLAMA, TIED),
    "granite": (
        {"logit_scale": 4.0, "embedding_scale": 3.0, "residual_scale": 0.5, "attention.scale": 0.4},
        LLAMA,
        TIED,
    ),
    "granite 4": (
        {"logit_scale": 4.0, "attention.head_count_kv": [SHARED] * 2, "ssm.conv_kernel": 4}
        | {"expert_count": 0, "expert_used_count": 0, "expert_shared_feed_forward_length": INNER},
        LLAMA,
        TIED,
    ),
    "olmo2": ({}, POST_NORMS | FLAT_NORMS | attention() | ffn(), UNTIED),
    "qwen2": (YARN | {"use_parallel_residual": True}, NORMS | attention(bias=True) | ffn(), TIED),
    "qwen3": (head_size(32), NORMS | attention(32) | head_norms(32) | ffn(), UNTIED),
    "qwen2moe": (
        NARROW_MOE | {"expert_shared_feed_forward_length": 64},
        NORMS
        | attention(bias=True)
        | experts(32)
        | ffn("_shexp", 64)
        | {"ffn_gate_inp_shexp.weight": (WIDTH,)},
        UNTIED,
    ),
    "qwen3moe": (
        NARROW_MOE | head_size(32),
        NORMS | attention(32) | head_norms(32) | experts(32),
        UNTIED,
    ),
    "gemma": (head_size(32), NORMS | attention(32) | ffn(), TIED),
    "gemma2": (
        head_size(32) | WINDOW | {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 2.0},
        GEMMA,
        TIED,
    ),
    "gemma2 27b": (head_size(32) | {"block_count": 46}, GEMMA, TIED),
    "gemma3": (head_size(32) | WINDOW | LINEAR | {"block_count": 6}, GEMMA | head_norms(32), TIED),
    "gemma3 no window": (head_size(32), GEMMA | head_norms(32), UNTIED),
    "gemma4": (
        GEMMA4_KEYS
        | {"embedding_length_per_layer_input": 32, "attention.shared_kv_layers": 2}
        | {"feed_forward_length": [32, 32, 64, 64], "final_logit_softcapping": 2.0},
        [gemma4(head, size=32) | PER_LAYER for head in (16, 32)]
        + [gemma4(head, size=64) | PER_LAYER | NO_KEYS for head in (16, 32)],
        TIED
        | GEMMA4_ROPE
        | linears(per_layer_token_embd=(TOKENS, 128), per_layer_model_proj=(128, WIDTH))
        | norms("per_layer_proj_norm", 32),
    ),
    "gemma4 experts": (
        GEMMA4_KEYS
        | NARROW_MOE
        | {"embedding_length_per_layer_input": 0, "attention.head_count_kv": [2, 1] * 2},
        [gemma4(16) | GEMMA4_MOE, gemma4(32, 1) | GEMMA4_MOE | {"attn_v.weight": None}],
        TIED | GEMMA4_ROPE,
    ),
    "phi3": (WINDOW, PHI3, UNTIED),
    "phi3 long": (
        LONGROPE | HALF_ROTARY,
        PHI3,
        TIED | factors("factors_short", "factors_long", pairs=4),
    ),
    "phi3 short": (
        LONGROPE | {"rope.scaling.original_context_length": 512},
        PHI3,
        UNTIED | factors("factors_short", "factors_long"),
    ),
    "gpt-oss": (
        NARROW_MOE | WINDOW | YARN,
        norms("attn_norm post_attention_norm")
        | attention(bias=True)
        | OUTPUT_BIAS
        | experts(32, True)
        | {"attn_sinks.weight": (HEADS,)},
        UNTIED,
    ),
    "minimax-m2": (
        MOE | HALF_ROTARY | {"expert_feed_forward_length": INNER, "expert_gating_func": 2},
        NORMS | attention() | FLAT_NORMS | experts() | {"exp_probs_b.bias": (EXPERTS,)},
        UNTIED,
    ),
    "gpt2": (LAYER_NORM | NO_ROPE, GPT2, BIASED | linears(position_embd=(1024, WIDTH))),
    "bloom": (
        LAYER_NORM | NO_ROPE | {"feed_forward_length": 256},
        GPT2 | ffn(size=256, bias=True, gated=False),
        BIASED | norms("token_embd_norm", bias=True),
    ),
    "falcon": (LAYER_NORM | {"attention.head_count_kv": 1}, FALCON | fused(1), BIASED),
    "falcon 40b": (LAYER_NORM, FALCON | fused(SHARED) | norms("attn_norm_2", bias=True), BIASED),
    "starcoder2": (
        LAYER_NORM,
        LAYER_NORMS | attention(bias=True) | OUTPUT_BIAS | ffn(bias=True, gated=False),
        BIASED,
    ),
    "stablelm": (LAYER_NORM | HALF_ROTARY, LAYER_NORMS | attention(bias=True) | ffn(), BIASED),
    "stablelm parallel": (LAYER_NORM, norms("attn_norm", bias=True) | attention() | ffn(), BIASED),
    "nemotron": (LAYER_NORM | HALF_ROTARY, LAYER_NORMS | attention() | ffn(gated=False), BIASED),
    "mamba": (SSM, MAMBA, TIED),
    "mamba falcon": (SSM | {"ssm.dt_b_c_rms": True}, MAMBA, UNTIED),
    "lfm2": (
        {"attention.head_count_kv": [0, SHARED], "shortconv.l_cache": 3},
        [NORMS | ffn() | SHORTCONV, LLAMA | head_norms(HEAD)],
        norms("token_embd_norm"),
    ),
}


def _values(name, shape):
    """Each layer keeps its input's size, so that every setting shows in the logits."""
    if not isinstance(shape, tuple):
        return shape
    x = np.random.default_rng(zlib.crc32(name.encode())).standard_normal(shape, "f4")
    if name.endswith("ssm_a"):
        return -np.exp(x)
    if name.endswith("bias"):
        return 0.3 * x
    return 1 + 0.2 * x if len(shape) == 1 and "shexp" not in name else x / shape[-1] ** 0.5


def _stored(name, x, kind, decoded):
    """As in llama-quantize's files, vectors, routers and tables of positions stay in float32."""
    is_matrix = x.ndim > 1 and x.shape[-1] % 32 == 0 and name.endswith("weight")
    if not is_matrix or "gate_inp" in name or "position" in name:
        return x
    kind = kind(name) if callable(kind) else kind
    blocks = gguf.quantize(x, kind)
    return gguf.dequantize(blocks, kind).astype("f4") if decoded else (blocks, kind)


def write_keys(path, architecture, keys, tensors=None, **options):
    writer = gguf.GGUFWriter(path, architecture, **options)
    for key, value in keys.items():
        if type(value) is int and value >= 0:
            writer.add_uint32(key, value)
        elif value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    return _finish(writer, tensors or {}, path)


def write_model(path, name="llama", keys=(), tensors=(), kind=Type.Q8_0, decoded=False, **options):
    """One of MODELS, with changes. If `decoded`, the file has its blocks' values in float32."""
    architecture, (own, layers, others) = name.split()[0], MODELS[name]
    keys = {
        **{"block_count": 2, "context_length": 1024, "embedding_length": WIDTH, RMS_EPS: EPS},
        **{"attention.head_count": HEADS, "attention.head_count_kv": SHARED},
        **{"feed_forward_length": INNER, "rope.freq_base": 500.0},
        **own,
        **VOCABULARY,
        **dict(keys),
    }
    layers = layers if isinstance(layers, list) else [layers]
    shapes = {"token_embd.weight": (TOKENS, WIDTH), **others}
    for k in range(own.get("block_count", 2)):
        shapes |= {f"blk.{k}.{n}": shape for n, shape in layers[k % len(layers)].items()}
    shapes = {n: shape for n, shape in (shapes | dict(tensors)).items() if shape is not None}
    stored = {n: _stored(n, _values(n, shape), kind, decoded) for n, shape in shapes.items()}
    keys = {
        key if key.startswith(("general.", "tokenizer.")) else f"{architecture}.{key}": value
        for key, value in keys.items()
    }
    return write_keys(path, architecture, keys, stored, **options)


def llama_logits(path, prompt=PROMPT):
    """The prompt's ids, and the logits after each. The cache is in float32."""
    output = path.with_suffix(".results")
    exact = "-ctk", "f32", "-ctv", "f32", "-fa", "off"
    quick = "-t", 1, "-c", 256, "-fit", "off"
    llama("llama-results", "-m", path, "-p", prompt, "-o", output, *exact, *quick)
    found = read_tensors(output)
    ids = found["tokens"].data.tolist()
    return ids, np.array(found["logits"].data).reshape(len(ids), -1)
