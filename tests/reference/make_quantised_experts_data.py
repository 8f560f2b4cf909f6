"""Makes a tiny Qwen3-MoE in FP8 and a tiny gpt-oss in MXFP4, laid out as published, and their answers.

    python tests/reference/make_quantised_experts_data.py [MODEL...]

This script names the tensors and writes the settings. transformers' own code quantises the FP8 and
dequantises both formats, and nvidia-modelopt's packs the MXFP4.
"""

import json
from pathlib import Path
from types import SimpleNamespace

import torch
from dequantised import Checkpoint, make_chosen, tensors_of
from modelopt.torch.quantization.qtensor import MXFP4QTensor
from safetensors.torch import save_file
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

BLOCK = 128
FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [BLOCK] * 2}
FP8_QUANTISER = SimpleNamespace(quantization_config=FineGrainedFP8Config(weight_block_size=(BLOCK, BLOCK)))
MXFP4 = {
    "modules_to_not_convert": [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ],
    "quant_method": "mxfp4",
}
SAMPLE = "model.layers.0.mlp.experts.1.down_proj.weight"


def save(base, folder, tensors, quantisation):
    tensors = {key: tensor.contiguous() for key, tensor in tensors.items()}
    save_file(tensors, Path(folder, "model.safetensors"), metadata={"format": "pt"})
    settings = json.loads(Path(base, "config.json").read_text()) | {"quantization_config": quantisation}
    Path(folder, "config.json").write_text(json.dumps(settings, indent=2) + "\n")


def write_fp8(base, folder):
    tensors = tensors_of(base)
    plain = [
        key.removesuffix(".weight") for key in tensors if key.endswith(("layernorm.weight", ".gate.weight"))
    ]
    for key in [key for key in tensors if key.endswith("_proj.weight")]:
        rows, columns = tensors[key].shape
        # transformers quantises whole blocks only, and zeros don't move a block's scale.
        padded = torch.nn.functional.pad(tensors[key], (0, -columns % BLOCK, 0, -rows % BLOCK))
        tensors |= Fp8Quantize(FP8_QUANTISER).convert({key: padded})
        tensors[key] = tensors[key][:rows, :columns]
    save(base, folder, tensors, FP8 | {"modules_to_not_convert": ["lm_head", *sorted(plain)]})


def dequantise_fp8(folder):
    stored, reader = tensors_of(folder), Fp8Dequantize(FP8_QUANTISER)
    return {
        key: reader.convert({"weight": codes, "weight_scale_inv": stored[f"{key}_scale_inv"]})["weight"]
        for key, codes in stored.items()
        if f"{key}_scale_inv" in stored
    }


def write_mxfp4(base, folder):
    tensors = tensors_of(base)
    for key in [key for key in tensors if key.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        weight = tensors.pop(key).transpose(1, 2).contiguous()
        packed, scales = MXFP4QTensor.quantize(weight, 32)
        tensors[f"{key}_blocks"] = packed._quantized_data.reshape(*weight.shape[:2], -1, 16)
        tensors[f"{key}_scales"] = scales.reshape(*weight.shape[:2], -1)
    save(base, folder, tensors, MXFP4)


def dequantise_mxfp4(folder):
    stored = tensors_of(folder)
    return {
        key: convert_moe_packed_tensors(stored[f"{key}_blocks"], stored[f"{key}_scales"], dtype=torch.float32)
        for key in [key.removesuffix("_blocks") for key in stored if key.endswith("_blocks")]
    }


CHECKPOINTS = [
    Checkpoint("qwen3_moe_fp8", write_fp8, dequantise_fp8, "qwen3_moe", ("fused",), SAMPLE),
    Checkpoint("gpt_oss_mxfp4", write_mxfp4, dequantise_mxfp4, "gpt_oss", ("all_linear", "fused"), SAMPLE),
]

if __name__ == "__main__":
    make_chosen(CHECKPOINTS)
