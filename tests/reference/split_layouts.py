"""Rewrites an adapter that PEFT saved into the layouts of other trainers, with the same updates.

PEFT can't load most of those, so the answers are recorded first. What a layout keeps apart, or stores once
for all experts, `prepare` puts into PEFT's form: blocks of ranks that reach only their own outputs, or
copies.
"""

import json

import torch
from safetensors.torch import load_file, save_file

WEIGHTS = "adapter_model.safetensors"


def halves(up, interleaved):
    """The gate's rows and up's, of [output, rank, expert]."""
    return (up[0::2], up[1::2]) if interleaved else up.chunk(2)


def expert_pairs(tensors, experts):
    """For each layer and parameter: its key, A as [expert, rank, input] and B as [output, rank, expert]."""
    for key in [key for key in tensors if ".experts." in key and key.endswith("lora_A.weight")]:
        down, up = tensors[key], tensors[key.replace("lora_A", "lora_B")]
        yield key, down.view(experts, -1, down.shape[1]), up.view(len(up), -1, experts)


def prepare(layout, tensors, config):
    """Edits the tensors in place."""
    if layout == "parts":
        keys = config.linear_num_key_heads * config.linear_key_head_dim
        for up in (tensor for key, tensor in tensors.items() if "in_proj_qkv.lora_B" in key):
            part_of_row = (torch.arange(len(up)) // keys).clamp(max=2)
            up *= part_of_row[:, None] == torch.arange(up.shape[1]) // (up.shape[1] // 3)
    if layout not in ("one_by_one", "shared"):
        return
    for key, down, up in expert_pairs(tensors, config.num_experts):
        if "base_layer" in key:
            gate_rows, up_rows = halves(up, config.model_type == "gpt_oss")
            rank = up.shape[1] // 2
            gate_rows[:, rank:] = up_rows[:, :rank] = 0
        if layout == "shared" and "base_layer" in key:
            down[:] = down[:1].clone()
        elif layout == "shared":
            up[:] = up[..., :1].clone()


def split_experts(layout, tensors, config):
    for key, down, up in expert_pairs(tensors, config.num_experts):
        holder = key[: key.index(".experts.")] + ".experts"
        del tensors[key], tensors[key.replace("lora_A", "lora_B")]
        parts = {("down_proj", "w2"): (down, up)}
        if "base_layer" in key:
            rank = up.shape[1] // 2
            gate_rows, up_rows = halves(up, config.model_type == "gpt_oss")
            parts = {
                ("gate_proj", "w1"): (down[:, :rank], gate_rows[:, :rank]),
                ("up_proj", "w3"): (down[:, rank:], up_rows[:, rank:]),
            }
        for (name, short_name), (a, b) in parts.items():
            for side, stack in (("A", a), ("B", b.permute(2, 0, 1))):
                if layout == "shared":
                    once = side == ("B" if name == "down_proj" else "A")
                    tensors[f"{holder}.{short_name}.lora_{side}.weight"] = stack[:1] if once else stack
                else:
                    tensors |= {f"{holder}.{e}.{name}.lora_{side}.weight": one for e, one in enumerate(stack)}


def list_experts(tensors, config):
    for key, down, up in expert_pairs(tensors, config.num_experts):
        holder = key[: key.index(".experts.")] + (
            ".experts.gate_up_projs" if "base_layer" in key else ".experts.down_projs"
        )
        del tensors[key], tensors[key.replace("lora_A", "lora_B")]
        for expert in range(config.num_experts):
            tensors[f"{holder}.{expert}.lora_A.weight"] = down[expert]
            tensors[f"{holder}.{expert}.lora_B.weight"] = up[..., expert]


def split_recurrent_inputs(tensors, config):
    keys = config.linear_num_key_heads * config.linear_key_head_dim
    for key in [key for key in tensors if "in_proj_qkv.lora_A" in key]:
        down, up = tensors.pop(key), tensors.pop(key.replace("lora_A", "lora_B"))
        rows = up.split([keys, keys, len(up) - 2 * keys])
        for index, name in enumerate("qkv"):
            own = key.replace("in_proj_qkv", f"in_proj_{name}")
            tensors[own] = down.chunk(3)[index]
            tensors[own.replace("lora_A", "lora_B")] = rows[index].chunk(3, dim=1)[index]
    for key in [key for key in tensors if ".lm_head." in key]:
        tensors[key.replace("lm_head", "model.unembed_tokens")] = tensors.pop(key)


def edit(folder, change):
    tensors = {key: tensor.clone() for key, tensor in load_file(folder / WEIGHTS).items()}
    change(tensors)
    save_file({key: tensor.contiguous().clone() for key, tensor in tensors.items()}, folder / WEIGHTS)


def rewrite(layout, folder, config):
    settings = json.loads((folder / "adapter_config.json").read_text())
    plain = {"target_parameters": None, "rank_pattern": {}, "alpha_pattern": {}}

    def change(tensors):
        if layout == "parts":
            split_recurrent_inputs(tensors, config)
            settings.update(plain, target_modules="all-linear")
        elif layout == "lists":
            list_experts(tensors, config)
            settings.update(plain, target_modules=r".*\.(v_proj|(gate_up|down)_projs\.\d+)")
        elif layout in ("one_by_one", "shared"):
            split_experts(layout, tensors, config)
            names = ["gate_proj", "up_proj", "down_proj"] if layout == "one_by_one" else ["w1", "w2", "w3"]
            settings.update(plain, target_modules=sorted({*settings["target_modules"], *names}))
        else:
            for key, down, up in expert_pairs(tensors, config.num_experts):
                in_blocks = up.transpose(1, 2).flatten(1)
                tensors[key.replace("lora_A", "lora_B")] = up if layout == "stacked" else in_blocks
                tensors[key] = down if layout == "stacked" else tensors[key]
            settings.update({"troupe_expert_blocks": True} if layout == "blocks" else {})

    edit(folder, change)
    (folder / "adapter_config.json").write_text(json.dumps(settings, indent=2) + "\n")
