"""Qwen 1 and InternLM2, for which transformers has no class.

Each computes what a Qwen2 or a Llama does, under other names and with q, k and v in one matrix. The answers
come from that equivalent model. Its files, and those that PEFT saved for it, are then rewritten.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass

import torch
from safetensors.torch import load_file, save_file


@dataclass
class Conversion:
    names: dict  # replacements within a key, in order
    fuse: Callable  # (q, k, v, the equivalent model's config) → the fused rows
    config: Callable  # the equivalent model's config → the family's

    def rename(self, key):
        for old, new in self.names.items():
            key = key.replace(old, new)
        return key

    def rewrite_tensors(self, file, config):
        tensors = load_file(file)
        converted = {}
        for key, tensor in tensors.items():
            if "q_proj" in key:
                k, v = (tensors[key.replace("q_proj", name)] for name in ("k_proj", "v_proj"))
                if "lora_A" in key:
                    assert torch.equal(tensor, k) and torch.equal(tensor, v)
                else:
                    tensor = self.fuse(tensor, k, v, config)
            if "k_proj" not in key and "v_proj" not in key:
                prefix = "base_model.model." if key.startswith("base_model.") else ""
                converted[prefix + self.rename(key.removeprefix(prefix))] = tensor.clone()
        save_file(converted, file, metadata={"format": "pt"})

    def rewrite(self, model_folder, adapter_folders):
        config = json.loads((model_folder / "config.json").read_text())
        self.rewrite_tensors(model_folder / "model.safetensors", config)
        (model_folder / "config.json").write_text(json.dumps(self.config(config), indent=2) + "\n")
        for folder in adapter_folders:
            self.rewrite_tensors(folder / "adapter_model.safetensors", config)
            settings = json.loads((folder / "adapter_config.json").read_text())
            paths = (key.split(".lora_")[0] for key in load_file(folder / "adapter_model.safetensors"))
            settings["target_modules"] = sorted({path.split(".")[-1] for path in paths})
            (folder / "adapter_config.json").write_text(json.dumps(settings, indent=2) + "\n")


def shared_settings(config, *more):
    keys = ("hidden_size", "num_hidden_layers", "num_attention_heads", "max_position_embeddings")
    return {key: config[key] for key in (*keys, "vocab_size", "tie_word_embeddings", *more)}


QWEN1 = Conversion(
    names={
        "model.embed_tokens": "transformer.wte",
        "model.layers": "transformer.h",
        "model.norm": "transformer.ln_f",
        "input_layernorm": "ln_1",
        "post_attention_layernorm": "ln_2",
        "self_attn.q_proj": "attn.c_attn",
        "self_attn.o_proj": "attn.c_proj",
        "up_proj": "w1",
        "gate_proj": "w2",
        "down_proj": "c_proj",
    },
    fuse=lambda q, k, v, _: torch.cat([q, k, v]),
    config=lambda config: (
        shared_settings(config)
        | {
            "model_type": "qwen",
            "architectures": ["QWenLMHeadModel"],
            "intermediate_size": 2 * config["intermediate_size"],
            "kv_channels": config["head_dim"],
            "layer_norm_epsilon": config["rms_norm_eps"],
            "rotary_emb_base": config["rope_parameters"]["rope_theta"],
            "rotary_pct": 1.0,
            "no_bias": True,
            "scale_attn_weights": True,
            "seq_length": config["max_position_embeddings"],
            "use_dynamic_ntk": True,
            "use_logn_attn": True,
        }
    ),
)


def group_by_kv_head(q, k, v, config):
    groups = [rows.unflatten(0, (config["num_key_value_heads"], -1)) for rows in (q, k, v)]
    return torch.cat(groups, dim=1).flatten(0, 1)


INTERNLM2 = Conversion(
    names={
        "embed_tokens": "tok_embeddings",
        "lm_head": "output",
        "input_layernorm": "attention_norm",
        "post_attention_layernorm": "ffn_norm",
        "self_attn.q_proj": "attention.wqkv",
        "self_attn.o_proj": "attention.wo",
        "mlp.gate_proj": "feed_forward.w1",
        "mlp.up_proj": "feed_forward.w3",
        "mlp.down_proj": "feed_forward.w2",
    },
    fuse=group_by_kv_head,
    config=lambda config: (
        shared_settings(config, "intermediate_size", "num_key_value_heads", "rms_norm_eps", "hidden_act")
        | {
            "model_type": "internlm2",
            "architectures": ["InternLM2ForCausalLM"],
            "bias": False,
            "eos_token_id": config["eos_token_id"],
            "rope_theta": config["rope_parameters"]["rope_theta"],
            "rope_scaling": {"type": "dynamic", "factor": 2.0},
        }
    ),
)
