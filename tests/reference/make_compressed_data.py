"""Makes the tiny compressed-tensors checkpoints and their answers. Needs llmcompressor, which writes them.

    python tests/reference/make_compressed_data.py [MODEL...]

llama_ct_mixed needs llmcompressor 0.13 with the versions it pins: compressed-tensors 0.21 has no
`actorder: group`, and with transformers 5.27 the KV scheme is silently dropped.
"""

import json
from pathlib import Path

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.mx_utils import decompress_mx_scale
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, dequantize
from datasets import Dataset
from dequantised import Checkpoint, calibration_prompts, make_chosen, tensors_of
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import GPTQModifier, QuantizationModifier
from tiny_models import load_model
from tiny_tokenizer import make_tokenizer
from transformers import AutoModelForCausalLM

MIXED_IGNORE = ["lm_head", r"re:.*\.1\.mlp\.gate_proj"]


def group(targets, **weights):
    return {"targets": targets, "weights": weights}


def w4a16():
    groups = {"group_0": group(["Linear"], num_bits=4, strategy="group", group_size=64)}
    return QuantizationModifier(config_groups=groups, ignore=["lm_head"])


def preset(scheme):
    return lambda: QuantizationModifier(targets="Linear", scheme=scheme, ignore=["lm_head"])


def mixed():
    """In layer 0, q, k and v each have another format. The class comes first, but names must beat it."""
    groups = {
        "group_0": group(["Linear"], num_bits=8, strategy="channel"),
        "group_1": group(
            [r"re:.*\.(o|down)_proj$", "model.layers.0.self_attn.k_proj"],
            num_bits=4, strategy="group", group_size=32, symmetric=False, actorder="group",
        ),
        "group_2": group([r"re:.*\.0\..*(v|up)_proj"], num_bits=8, type="float", strategy="channel"),
    }  # fmt: skip
    return GPTQModifier(
        config_groups=groups,
        ignore=MIXED_IGNORE,
        kv_cache_scheme={"num_bits": 8, "type": "float", "strategy": "tensor"},
    )


def quantiser(recipe):
    def write(base, folder):
        model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.bfloat16)
        prompts = calibration_prompts()
        rows = {"input_ids": prompts.tolist(), "attention_mask": torch.ones_like(prompts).tolist()}
        oneshot(
            model=model,
            processor=make_tokenizer(),
            recipe=recipe(),
            dataset=Dataset.from_dict(rows),
            num_calibration_samples=len(prompts),
            shuffle_calibration_samples=False,
        )
        model.save_pretrained(folder, save_compressed=True)

    return write


def write_mixed(base, folder):
    quantiser(mixed)(base, folder)
    assert "model.layers.0.self_attn.k_scale" in tensors_of(folder)
    # The library saves the names that a pattern matched. It reads patterns too, so this one is put back.
    path = Path(folder, "config.json")
    settings = json.loads(path.read_text())
    settings["quantization_config"]["ignore"] = MIXED_IGNORE
    path.write_text(json.dumps(settings, indent=2) + "\n")


def dequantise_fp4(parts, scheme):
    """The steps of the library's own decompression, which would round each of them to bf16."""
    codes, scales = parts["weight_packed"], parts["weight_scale"]
    values = unpack_fp4_from_uint8(codes, len(codes), 2 * codes.shape[1], torch.float32)
    scales = decompress_mx_scale(scales) if scales.dtype == torch.uint8 else scales
    return dequantize(
        values, scales.float(), args=scheme.weights, global_scale=parts.get("weight_global_scale")
    )


def dequantise_module(parts, scheme):
    compressor = BaseCompressor.get_value_from_registry(getattr(scheme.format, "value", scheme.format))
    if scheme.weights.type == "float" and scheme.weights.num_bits == 4:
        weight = dequantise_fp4(parts, scheme)
        assert torch.allclose(weight, compressor.decompress(parts, scheme)["weight"].float(), rtol=0.01)
        return weight
    return compressor.decompress(parts | {"weight_scale": parts["weight_scale"].float()}, scheme)["weight"]


def dequantise(folder):
    stored, weights = tensors_of(folder), {}
    settings = json.loads(Path(folder, "config.json").read_text())["quantization_config"]
    model = load_model("llama")  # only so that the library matches its modules with the groups
    apply_quantization_config(model, QuantizationConfig.model_validate(settings | {"kv_cache_scheme": None}))
    for path, layer in model.named_modules():
        if hasattr(layer, "quantization_scheme"):
            parts = {key.rpartition(".")[2]: stored[key] for key in stored if key.startswith(f"{path}.")}
            weights[f"{path}.weight"] = dequantise_module(parts, layer.quantization_scheme)
            assert weights[f"{path}.weight"].dtype == torch.float32
    return weights


CHECKPOINTS = [
    Checkpoint("llama_w4a16", quantiser(w4a16), dequantise),
    Checkpoint("llama_nvfp4", quantiser(preset("NVFP4")), dequantise, adapters=("r5", "dora")),
    Checkpoint("llama_mxfp4", quantiser(preset("MXFP4A16")), dequantise),
    Checkpoint("llama_ct_mixed", write_mixed, dequantise),
]

if __name__ == "__main__":
    make_chosen(CHECKPOINTS)
