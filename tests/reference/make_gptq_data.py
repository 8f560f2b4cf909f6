"""Makes the tiny GPTQ and AWQ checkpoints and their answers. Needs gptqmodel, which writes and reads them.

    GPTQMODEL_CPU_WORKERS=2 GPTQMODEL_DISABLE_PACK_EXT=1 python tests/reference/make_gptq_data.py [MODEL...]

The first variable lets GPTQModel start on two cores, and the second spares it compiling its packer.
With gptqmodel installed, PEFT needs optimum too.
"""

import copy
import json
from pathlib import Path

import torch
from dequantised import Checkpoint, calibration_prompts, make_chosen, tensors_of
from gptqmodel import BACKEND, GPTQModel, QuantizeConfig
from gptqmodel.nn_modules.qlinear.torch import TorchLinear
from gptqmodel.quantization import FORMAT, METHOD
from gptqmodel.quantization.awq.utils.packing_utils import dequantize_gemm

# The second rule also matches layer 0's down_proj, where the first must win.
OVERRIDES = {
    r"+:.*\.0\.mlp\.down_proj": {"bits": 4, "group_size": 32},
    r"+:.*\.(o|down)_proj": {"group_size": 128},
    r".*\.0\.self_attn\.k_proj": {"bits": 4},
    r"-:.*\.1\.mlp\.(gate|up)_proj": {},
    "lm_head": {"bits": 8, "group_size": 32},
}


def quantiser(backend=BACKEND.TORCH, **settings):
    def write(base, folder):
        config = QuantizeConfig(device="cpu", offload_to_disk=False, **copy.deepcopy(settings))
        model = GPTQModel.load(base, config)
        model.layer_modules_strict = False  # it expects experts in every layer of a Qwen3-MoE
        rows = [
            {"input_ids": ids, "attention_mask": [1] * len(ids)} for ids in calibration_prompts().tolist()
        ]
        model.quantize(rows, backend=backend)
        model.save(folder)

    return write


def dequantise_gptq(folder):
    stored, weights = tensors_of(folder), {}
    model = GPTQModel.load(folder, backend=BACKEND.TORCH, device="cpu", dtype=torch.float16).model
    for path, layer in model.named_modules():
        if isinstance(layer, TorchLinear):
            layer.scales = stored[f"{path}.scales"].float()  # so that the products are not rounded
            weights[f"{path}.weight"] = layer.dequantize_weight().T
            assert weights[f"{path}.weight"].dtype == torch.float32
    return weights


def dequantise_awq(folder):
    stored, weights = tensors_of(folder), {}
    settings = json.loads(Path(folder, "config.json").read_text())["quantization_config"]
    for path in [key.removesuffix(".qweight") for key in stored if key.endswith(".qweight")]:
        codes, zeros, scales = (stored[f"{path}.{part}"] for part in ("qweight", "qzeros", "scales"))
        weight = dequantize_gemm(codes, zeros, scales.float(), settings["bits"], settings["group_size"])
        weights[f"{path}.weight"] = weight.T
    return weights


CHECKPOINTS = [
    Checkpoint("llama_gptq", quantiser(bits=4, group_size=64, sym=False, desc_act=False), dequantise_gptq),
    Checkpoint(
        "llama_gptq_desc_act",
        quantiser(bits=4, group_size=32, sym=False, desc_act=True),
        dequantise_gptq,
        adapters=("r5", "dora"),
    ),
    Checkpoint(
        "llama_gptq_mixed",
        quantiser(
            bits=8, group_size=64, sym=False, desc_act=False, format=FORMAT.GPTQ_V2, lm_head=True,
            dynamic=OVERRIDES,
        ),
        dequantise_gptq,
        sample="model.layers.0.self_attn.o_proj.weight",
    ),
    Checkpoint(
        "llama_awq",
        quantiser(BACKEND.TORCH_AWQ, method=METHOD.AWQ, format=FORMAT.GEMM, bits=4, group_size=64, sym=False),
        dequantise_awq,
        adapters=("r5", "dora"),
    ),
    Checkpoint(
        "qwen3_moe_gptq",
        quantiser(bits=4, group_size=32, sym=True, desc_act=True, dynamic={r"-:.*\.layers\.1\.mlp\.": {}}),
        dequantise_gptq,
        base="qwen3_moe",
        adapters=("fused",),
        sample="model.layers.0.mlp.experts.1.down_proj.weight",
    ),
]  # fmt: skip

if __name__ == "__main__":
    make_chosen(CHECKPOINTS)
