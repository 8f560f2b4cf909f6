"""A tiny model with seeded random weights for each family."""

import json
from dataclasses import dataclass, field

import torch
from answers import vocab_of
from converted_families import INTERNLM2, QWEN1, Conversion
from tiny_tokenizer import SIZE, is_readable
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

LOGIT_SPREAD = 2.0


@dataclass
class Model:
    name: str
    model_type: str
    config: dict
    # Each of these changes to the config must move the answers, or the tests would not see that setting.
    contrasts: list = field(default_factory=list)
    dtype: torch.dtype = torch.bfloat16
    shard_size: str = "1GB"
    conversion: Conversion | None = None
    prompt_lengths: tuple = (53, 7)
    fused_experts: bool = False  # saved as transformers holds them, and not as it finds them published


def shape(kv_heads, head_dim, layers=2, **settings):
    return {
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": layers,
        "num_attention_heads": 4,  # so that four shards can split it
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "max_position_embeddings": 2048,
        "tie_word_embeddings": False,
    } | settings


def rope(rope_type="default", theta=10000.0, **settings):
    return {"rope_type": rope_type, "rope_theta": theta} | settings


LLAMA3_ROPE = rope(
    "llama3", 500000.0, factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0,
    original_max_position_embeddings=64,
)  # fmt: skip
LONG_ROPE = rope(
    "longrope",
    short_factor=[1 + i / 12 for i in range(12)],
    long_factor=[1.5 + i for i in range(12)],
    original_max_position_embeddings=48,
    partial_rotary_factor=0.75,
)
LOCAL_THEN_GLOBAL = ["sliding_attention", "full_attention"]
GEMMA = {"tie_word_embeddings": True}
GROWING_QUERIES = rope(
    "yarn", factor=128.0, original_max_position_embeddings=16, llama_4_scaling_beta=0.5, mscale=1.0,
    mscale_all_dim=1.0,
)  # fmt: skip
TOKENS = {"vocab_size": SIZE, "bos_token_id": None, "eos_token_id": 0, "pad_token_id": None}
IMAGE_HALF = {
    "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "head_dim": 8,
    "patch_size": 2, "image_size": 8,
}  # fmt: skip

EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
SHARED_EXPERT = EXPERTS | {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 64}
QUARTER_ROPE = rope(theta=1e7, partial_rotary_factor=0.25)
RECURRENT = {
    # With less, the norm of a head whose terms nearly cancel blows its rounding up, in PyTorch's bf16 too.
    "rms_norm_eps": 3e-4,
    "layer_types": ["linear_attention", "full_attention"], "rope_parameters": QUARTER_ROPE,
    "linear_num_key_heads": 4, "linear_num_value_heads": 8, "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}  # fmt: skip
QWEN_IMAGE_HALF = {
    "depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "patch_size": 2,
    "out_hidden_size": 64, "num_position_embeddings": 4,
}  # fmt: skip
GEMMA4 = GEMMA | {"sliding_window": 12, "vocab_size_per_layer_input": SIZE, "final_logit_softcapping": 8.0}
GEMMA4_ROPE = {
    "sliding_attention": rope(),
    "full_attention": rope("proportional", 1e3, partial_rotary_factor=0.25),
}

MODELS = [
    Model(
        "llama", "llama", shape(2, 64, rope_parameters=LLAMA3_ROPE),
        contrasts=[{"rope_parameters": rope(theta=500000.0)}],
    ),
    Model(
        "qwen2", "qwen2",
        shape(1, 64, hidden_size=128, vocab_size=400, tie_word_embeddings=True,
              rope_parameters=rope(theta=1e6)),
        contrasts=[{"rope_parameters": rope()}],
    ),
    Model(
        "llama2", "llama", shape(4, 64, layers=1, rope_parameters=rope("linear", factor=2.0)),
        contrasts=[{"rope_parameters": rope()}], dtype=torch.float16, shard_size="120KB",
    ),
    Model(
        "mistral", "mistral", shape(1, 96, layers=1, sliding_window=20),
        contrasts=[{"sliding_window": 21}], dtype=torch.float32,
    ),
    Model(
        "qwen3", "qwen3",
        shape(1, 128, vocab_size=400, tie_word_embeddings=True,
              rope_parameters=rope("yarn", factor=4.0, original_max_position_embeddings=512)),
        contrasts=[{"rope_parameters": rope()}],
    ),
    Model("gemma", "gemma", shape(1, 256, layers=1, **GEMMA)),
    Model(
        "gemma2", "gemma2",
        shape(1, 64, sliding_window=12, layer_types=LOCAL_THEN_GLOBAL, query_pre_attn_scalar=32,
              attn_logit_softcapping=2.0, final_logit_softcapping=8.0, **GEMMA),
        contrasts=[{"sliding_window": 13}, {"query_pre_attn_scalar": 64}, {"attn_logit_softcapping": None},
                   {"final_logit_softcapping": None}],
    ),
    Model(
        "gemma3", "gemma3_text",
        shape(1, 64, sliding_window=12, layer_types=LOCAL_THEN_GLOBAL, query_pre_attn_scalar=48,
              rope_parameters={"sliding_attention": rope(),
                               "full_attention": rope("linear", 1e6, factor=8.0)}, **GEMMA),
        contrasts=[{"sliding_window": 13},
                   {"rope_parameters": {"sliding_attention": rope(), "full_attention": rope(theta=1e6)}}],
    ),
    # The prompts lie above LongRoPE's switch at 48 tokens, cross it while generating, and stay below it.
    Model(
        "phi3", "phi3",
        shape(2, 32, hidden_size=128, tie_word_embeddings=True, original_max_position_embeddings=48,
              rope_parameters=LONG_ROPE),
        contrasts=[{"rope_parameters": LONG_ROPE | {"long_factor": LONG_ROPE["short_factor"]}}],
        prompt_lengths=(53, 45, 7),
    ),
    Model(
        "gpt2", "gpt2",
        {"n_embd": 128, "n_inner": 128, "n_layer": 2, "n_head": 4, "n_positions": 128, "vocab_size": 389},
    ),
    Model(
        "granite", "granite",
        shape(2, 32, hidden_size=128, tie_word_embeddings=True, embedding_multiplier=1.5,
              residual_multiplier=0.4, attention_multiplier=0.25, logits_scaling=1.5, rms_norm_eps=0.05,
              attention_bias=True),
        contrasts=[{"embedding_multiplier": 1}, {"residual_multiplier": 1}, {"attention_multiplier": 0.177},
                   {"logits_scaling": 1}, {"rms_norm_eps": 0.008}],
    ),
    Model(
        "smollm3", "smollm3", shape(2, 32, no_rope_layers=[0, 1], rope_parameters=rope(theta=5e6)),
        contrasts=[{"no_rope_layers": [1, 1]}, {"no_rope_layers": [0, 0]}],
    ),
    Model(
        "olmo3", "olmo3",
        shape(2, 32, sliding_window=12, layer_types=LOCAL_THEN_GLOBAL,
              rope_parameters={"sliding_attention": rope(theta=5e5),
                               "full_attention": rope("yarn", 5e5, factor=8.0,
                                                      original_max_position_embeddings=256)}),
        contrasts=[{"sliding_window": 13},
                   {"rope_parameters": dict.fromkeys(LOCAL_THEN_GLOBAL, rope(theta=5e5))}],
    ),
    Model(
        "ministral3", "ministral3", shape(1, 32, layers=1, rope_parameters=GROWING_QUERIES),
        contrasts=[{"rope_parameters": GROWING_QUERIES | {"llama_4_scaling_beta": 0.0}}],
    ),
    Model(
        "mistral3", "mistral3",
        {"text_config": TOKENS | shape(2, 32, layers=1, model_type="mistral", sliding_window=None),
         "vision_config": IMAGE_HALF, "image_token_index": SIZE, "tie_word_embeddings": False},
    ),
    Model(
        "qwen3_moe", "qwen3_moe", shape(2, 32, layers=3, mlp_only_layers=[1], **EXPERTS),
        contrasts=[{"norm_topk_prob": True}, {"num_experts_per_tok": 3}],
    ),
    Model(
        "granitemoe", "granitemoe",
        shape(2, 32, hidden_size=128, intermediate_size=64, num_local_experts=5, num_experts_per_tok=3,
              tie_word_embeddings=True, embedding_multiplier=1.5, residual_multiplier=0.6,
              attention_multiplier=0.25, logits_scaling=1.5),
        contrasts=[{"residual_multiplier": 1}],
    ),
    Model(
        "gpt_oss", "gpt_oss",
        shape(2, 32, intermediate_size=64, num_local_experts=4, num_experts_per_tok=2, sliding_window=12,
              swiglu_limit=1.0),
        contrasts=[{"swiglu_limit": 7.0}, {"swiglu_alpha": 1.0}, {"sliding_window": 13}],
    ),
    Model(
        "qwen3_5_text", "qwen3_5_text",
        shape(2, 32, layers=3, **RECURRENT | {"linear_key_head_dim": 64,
              "layer_types": ["linear_attention", "full_attention", "linear_attention"]}),
        contrasts=[{"rope_parameters": rope(theta=1e7, partial_rotary_factor=0.5)}],
    ),
    Model(
        "qwen3_5", "qwen3_5",
        {"text_config": TOKENS | shape(1, 64, tie_word_embeddings=True, **RECURRENT | {
            "linear_num_value_heads": 4, "linear_key_head_dim": 128, "linear_value_head_dim": 96}),
         "vision_config": QWEN_IMAGE_HALF, "tie_word_embeddings": True},
    ),
    Model("qwen3_5_moe_text", "qwen3_5_moe_text", shape(1, 32, **RECURRENT, **SHARED_EXPERT)),
    Model(
        "qwen3_5_moe", "qwen3_5_moe",
        {"text_config": TOKENS | shape(1, 32, **RECURRENT | {"linear_num_value_heads": 4}, **SHARED_EXPERT),
         "vision_config": QWEN_IMAGE_HALF},
        fused_experts=True,
    ),
    Model("qwen3_next", "qwen3_next", shape(2, 32, decoder_sparse_step=2, **RECURRENT, **SHARED_EXPERT)),
    # As E2B: an input for each layer, and later layers with no KV of their own.
    Model(
        "gemma4_text", "gemma4_text",
        shape(1, 32, layers=4, intermediate_size=64, layer_types=2 * LOCAL_THEN_GLOBAL, global_head_dim=64,
              num_kv_shared_layers=2, use_double_wide_mlp=True, hidden_size_per_layer_input=32,
              rope_parameters=GEMMA4_ROPE, **GEMMA4),
        contrasts=[{"sliding_window": 13},
                   {"rope_parameters": GEMMA4_ROPE | {"full_attention": rope(theta=1e3)}}],
    ),
    # As 26B-A4B: experts beside the MLP, and global heads of 512 whose values come from their keys.
    Model(
        "gemma4", "gemma4",
        {"text_config": TOKENS | shape(2, 32, hidden_size=32, layer_types=LOCAL_THEN_GLOBAL,
                                       attention_k_eq_v=True, num_global_key_value_heads=1,
                                       hidden_size_per_layer_input=0,
                                       enable_moe_block=True, num_experts=6, top_k_experts=2,
                                       moe_intermediate_size=64, pad_token_id=0, **GEMMA4),
         "vision_config": IMAGE_HALF | {"num_key_value_heads": 1, "position_embedding_size": 4}},
    ),
    # transformers has no class for these two: the answers come from an equivalent model.
    Model("qwen", "qwen2", shape(4, 32, layers=1, hidden_size=128), conversion=QWEN1),
    Model("internlm2", "llama", shape(2, 32, layers=1, hidden_size=128), conversion=INTERNLM2),
]  # fmt: skip


def make_config(spec, changes=None):
    tokens = {} if "text_config" in spec.config else TOKENS
    settings = json.loads(json.dumps(tokens | spec.config | (changes or {})))  # a config edits its arguments
    return AutoConfig.for_model(spec.model_type, **settings)


def model_class(config):
    return AutoModelForImageTextToText if hasattr(config, "vision_config") else AutoModelForCausalLM


@torch.no_grad()
def randomise(model, tokenizer):
    """Gives every tensor a visible part in the answer, and keeps activations near 1."""
    family = model.config.model_type
    offset = family.startswith(("gemma", "qwen3_5", "qwen3_next")) and not family.startswith("gemma4")
    tables = {model.get_input_embeddings().weight, model.get_output_embeddings().weight}
    quiet = [token for token in range(vocab_of(model)) if not is_readable(tokenizer, token)]
    for name, tensor in model.named_parameters():
        if tensor in tables:
            tensor.normal_(0, LOGIT_SPREAD / tensor.shape[1] ** 0.5)
            tensor[quiet] *= 0.3  # so that greedy answers are printable
        elif name.endswith("A_log"):
            tensor.uniform_(-4, 0)  # heads remember for one token to fifty
        elif name.endswith("sinks"):
            tensor.normal_(1.5, 1)
        elif tensor.dim() == 3:
            tensor.normal_(0, tensor.shape[1 if family == "gpt_oss" else 2] ** -0.5)
        elif tensor.dim() == 2 and not name.endswith("bias"):
            inputs = tensor.shape[0 if ".c_" in name else 1]  # GPT-2 stores its linear layers transposed
            tensor.normal_(0, inputs**-0.5)
        elif name.endswith("bias"):
            tensor.normal_(0, 0.2)
        else:
            tensor.normal_(1, 0.2)
            if name.endswith(("model.norm.weight", "ln_f.weight")):
                tensor *= torch.randn_like(tensor).sign()  # or a tied head would repeat its input
            if family.startswith("gemma4") and name.endswith("q_norm.weight"):
                tensor *= len(tensor) ** -0.5  # its scores have no scale of their own
            if name.endswith("router.scale"):
                tensor *= len(tensor) ** 0.5
            tensor -= float(offset and "linear_attn" not in name)
        # Equal in every file type: fp16 has fewer small values than bf16.
        tensor.copy_(tensor.half().bfloat16())
    for name, tensor in model.named_buffers():
        if name.endswith("layer_scalar"):
            tensor.uniform_(0.5, 0.9)


def save_model(spec, tokenizer, folder):
    config = make_config(spec)
    model = model_class(config).from_config(config, dtype=torch.float32)
    randomise(model, tokenizer)
    for tensor in model.parameters():
        tensor.data = tensor.data.to(spec.dtype)
    model.save_pretrained(folder, max_shard_size=spec.shard_size, save_original_format=not spec.fused_experts)
    tokenizer.save_pretrained(folder)


def load_model(folder, config=None):
    return (
        model_class(AutoConfig.from_pretrained(folder))
        .from_pretrained(folder, config=config, dtype=torch.float32, attn_implementation="eager")
        .eval()
    )


def as_first_gemma4(config):
    if "text_config" in config:
        return config | {"text_config": as_first_gemma4(config["text_config"])}
    old = dict(config)
    heads = next(iter(old.pop("per_layer_config").values()))
    return old | {
        "global_head_dim": heads["head_dim"],
        "num_global_key_value_heads": heads.get("num_key_value_heads"),
    }


def as_transformers_4(config):
    """The same config.json in the spelling of transformers 4."""
    old = {
        key: value for key, value in config.items() if key not in ("rope_parameters", "transformers_version")
    }
    if "num_local_experts" in old and config["model_type"] == "qwen3_moe":
        old["num_experts"] = old.pop("num_local_experts")
    if config["model_type"].startswith("gemma4"):
        return as_first_gemma4(config)
    if config["model_type"] != "olmo3" and "linear_attention" not in config.get("layer_types", []):
        old.pop("layer_types", None)
    if "dtype" in old:
        old["torch_dtype"] = old.pop("dtype")
    if "text_config" in old:
        old["text_config"] = as_transformers_4(old["text_config"])
    parameters = dict(config.get("rope_parameters") or {})
    if config["model_type"] == "olmo3":
        parameters = dict(parameters["full_attention"])
    elif "full_attention" in parameters:
        old["rope_local_base_freq"] = parameters["sliding_attention"]["rope_theta"]
        old.pop("_sliding_window_pattern", None)
        old["sliding_window_pattern"] = config["layer_types"].index("full_attention") + 1
        parameters = dict(parameters["full_attention"])
    if parameters:
        old["rope_theta"] = parameters.pop("rope_theta")
        if "partial_rotary_factor" in parameters:
            old["partial_rotary_factor"] = parameters.pop("partial_rotary_factor")
        if config["model_type"] == "phi3":
            parameters["type"] = parameters.pop("rope_type")
            del parameters["original_max_position_embeddings"]
        old["rope_scaling"] = None if parameters.get("rope_type") == "default" else parameters
    return old
