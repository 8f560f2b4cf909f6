"""Makes the tiny ModelOpt checkpoints and their answers. Needs nvidia-modelopt, which writes and reads them.

    python tests/reference/make_modelopt_data.py [MODEL...]

ModelOpt 0.49 imports with torch 2.13, but not with 2.16.
"""

import copy
import json
from pathlib import Path

import modelopt.torch.quantization as mtq
import torch
from dequantised import Checkpoint, calibration_prompts, make_chosen, tensors_of
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor
from modelopt.torch.quantization.utils import update_quant_cfg_with_kv_cache_quant
from transformers import AutoModelForCausalLM


def export(base, folder, config):
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.bfloat16).eval()
    mtq.quantize(model, config, lambda model: model(calibration_prompts()))
    export_hf_checkpoint(model, export_dir=folder)


def write_fp8(base, folder):
    config = copy.deepcopy(mtq.FP8_DEFAULT_CFG)
    export(base, folder, update_quant_cfg_with_kv_cache_quant(config, mtq.FP8_KV_CFG["quant_cfg"]))
    # Older exports have their settings in hf_quant_config.json alone.
    path = Path(folder, "config.json")
    settings = json.loads(path.read_text())
    del settings["quantization_config"]
    path.write_text(json.dumps(settings, indent=2) + "\n")


def write_nvfp4(base, folder):
    export(base, folder, copy.deepcopy(mtq.NVFP4_DEFAULT_CFG))


def dequantise(folder):
    stored, weights = tensors_of(folder), {}
    for key in [key for key in stored if f"{key}_scale" in stored]:
        codes, scale = stored[key], stored[f"{key}_scale"]
        if codes.dtype == torch.uint8:
            packed = NVFP4QTensor(torch.Size([len(codes), 2 * codes.shape[1]]), torch.float32, codes)
            weights[key] = packed.dequantize(
                scale=scale, double_scale=stored[f"{key}_scale_2"], block_sizes={-1: 16}
            )
        else:
            weights[key] = FP8QTensor(codes.shape, torch.float32, codes).dequantize(scale=scale)
    return weights


CHECKPOINTS = [
    Checkpoint("llama_modelopt_fp8", write_fp8, dequantise),
    Checkpoint("llama_modelopt_nvfp4", write_nvfp4, dequantise, adapters=("r5", "dora")),
]

if __name__ == "__main__":
    make_chosen(CHECKPOINTS)
