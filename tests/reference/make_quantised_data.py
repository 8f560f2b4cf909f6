"""Makes the tiny Llama's NF4 and FP8 checkpoints and their answers. Run it after make_peft_data.py.

It needs bitsandbytes too. The answers are those of transformers and PEFT in fp32 on the dequantised weights.
For NF4 they are also checked against PEFT on bitsandbytes' own 4-bit layers.
"""

import json
import shutil
from pathlib import Path

import torch
from answers import LEAST_EFFECT_IN_TOLERANCES, distance, make_answers
from bitsandbytes.functional import dequantize_4bit
from bitsandbytes.nn import Linear4bit
from make_peft_data import DATA, prepare, report, seed, write_answers
from peft import PeftModel
from safetensors.torch import load_file, save_file
from tiny_adapters import DORA, Adapter, lora, save_adapter
from tiny_models import load_model
from tiny_tokenizer import make_tokenizer
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

PLAIN = Path("llama")
NF4 = Path("llama_nf4")
NF4_ADAPTERS = [Adapter("qlora", lora(8, "all-linear")), DORA]
SAMPLE = "model.layers.0.self_attn.q_proj.weight"
LARGEST_FP8 = 448
FP8_PER_CHANNEL = {
    "quant_method": "compressed-tensors",
    "format": "float-quantized",
    "quantization_status": "compressed",
    "ignore": ["lm_head"],
    "kv_cache_scheme": None,
    "config_groups": {
        "group_0": {
            "targets": ["Linear"],
            "weights": {
                "type": "float",
                "num_bits": 8,
                "strategy": "channel",
                "symmetric": True,
                "dynamic": False,
            },
            "input_activations": None,
            "output_activations": None,
        }
    },
}
FP8_IN_BLOCKS = {
    "quant_method": "fp8",
    "fmt": "e4m3",
    "activation_scheme": "dynamic",
    "weight_block_size": [128, 128],
}


def with_weights(weights):
    model = load_model(PLAIN)
    assert not model.load_state_dict(weights, strict=False).unexpected_keys
    return model


def answer(name, model):
    seed(name)
    answers = make_answers(model, make_tokenizer(), (53, 7))
    effect = distance(answers, load_model(PLAIN))
    report(name, answers, effect)
    assert effect > (LEAST_EFFECT_IN_TOLERANCES if isinstance(model, PeftModel) else 1)
    return answers


def load_nf4(double):
    config = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=double,
        bnb_4bit_compute_dtype=torch.bfloat16,
    )
    model = AutoModelForCausalLM.from_pretrained(
        PLAIN, quantization_config=config, dtype=torch.bfloat16, device_map="cpu"
    )
    # With AVX-512 BF16, bitsandbytes repacks a weight at its first use, and PEFT's DoRA then misreads it.
    for layer in model.modules():
        if isinstance(layer, Linear4bit):
            layer.support_avx512bf16_for_cpu = False
    return model


def make_nf4(name, double, files):
    weights = {
        f"{path}.weight": dequantize_4bit(layer.weight.data, layer.weight.quant_state)
        for path, layer in load_nf4(double).named_modules()
        if isinstance(layer, Linear4bit)
    }
    answers = {"base": answer(name, with_weights(weights)) | files}
    for spec in NF4_ADAPTERS:
        folder = DATA / "adapters" / NF4 / spec.name
        model = PeftModel.from_pretrained(with_weights(weights), folder).eval()
        answers[spec.name] = answer(f"{name}/{spec.name}", model)
        assert distance(answers[spec.name], PeftModel.from_pretrained(load_nf4(double), folder).eval()) < 1
    write_answers(name, answers)
    return weights[SAMPLE]


def make_fp8(name, config, scale_name, block):
    shutil.rmtree(name, ignore_errors=True)
    shutil.copytree(PLAIN, name, ignore=shutil.ignore_patterns("config.v4.json"))
    seed(name)
    tensors, weights = load_file(PLAIN / "model.safetensors"), {}
    for key in [key for key in tensors if key.endswith("_proj.weight")]:
        weight = tensors[key].float()
        rows, columns = min(block[0], weight.shape[0]), min(block[1], weight.shape[1])
        largest = weight.abs().unflatten(1, (-1, columns)).unflatten(0, (-1, rows)).amax((1, 3))
        # Uneven, so that a scale from the wrong block shows.
        scales = (largest / LARGEST_FP8 * (1 + 7 * torch.rand_like(largest))).bfloat16()
        spread = scales.float().repeat_interleave(rows, 0).repeat_interleave(columns, 1)
        tensors[key] = (weight / spread).to(torch.float8_e4m3fn)
        tensors[key.removesuffix("weight") + scale_name] = scales.float() if block[0] > 1 else scales
        weights[key] = tensors[key].float() * spread
    save_file(tensors, f"{name}/model.safetensors", metadata={"format": "pt"})
    settings = json.loads((PLAIN / "config.json").read_text()) | {"quantization_config": config}
    Path(name, "config.json").write_text(json.dumps(settings, indent=2) + "\n")

    adapted = PeftModel.from_pretrained(with_weights(weights), DATA / "adapters" / PLAIN / "r5").eval()
    base = answer(name, with_weights(weights)) | {"adapters": PLAIN.name}
    write_answers(name, {"base": base, "r5": answer(f"{name}/r5", adapted)})


def main():
    prepare()
    for old in (NF4, DATA / "adapters" / NF4):
        shutil.rmtree(old, ignore_errors=True)
    load_nf4(double=True).save_pretrained(NF4)
    make_tokenizer().save_pretrained(NF4)
    for spec in NF4_ADAPTERS:
        seed(f"{NF4}/{spec.name}")
        save_adapter(spec, PLAIN, DATA / "adapters" / NF4 / spec.name, fuses_qkv=False)
    at_load = {"model": PLAIN.name, "adapters": NF4.name, "at_load": "nf4"}
    samples = {
        f"checkpoint.{SAMPLE}": make_nf4("llama_nf4", True, {}),
        f"at_load.{SAMPLE}": make_nf4("llama_nf4_at_load", False, at_load),
    }
    save_file(samples, NF4 / "dequantised.safetensors")
    make_fp8("llama_fp8_channel", FP8_PER_CHANNEL, "weight_scale", (1, 1 << 30))
    make_fp8("llama_fp8_block", FP8_IN_BLOCKS, "weight_scale_inv", (128, 128))


if __name__ == "__main__":
    main()
