"""Makes and checks the models of families.py. It runs in PEFT's environment, with transformers as the judge.

family_models.py make NAME FOLDER ADAPTERS CONVERTER
family_models.py check FOLDER < [[adapter, prompt, answer], ...]
"""

import json
import sys
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

from bench.common.synthetic import FIRST_WORD, Shape, write_description

CONFIGS: dict[str, dict[str, Any]] = {
    "granite-moe": {
        "model_type": "granitemoe", "vocab_size": 49155, "hidden_size": 1024, "intermediate_size": 512,
        "num_hidden_layers": 24, "num_attention_heads": 16, "num_key_value_heads": 8, "num_local_experts": 32,
        "num_experts_per_tok": 8, "attention_multiplier": 0.015625, "residual_multiplier": 0.22,
        "embedding_multiplier": 12.0,
    },
    "qwen3.5": {
        "model_type": "qwen3_5_text", "vocab_size": 248320, "hidden_size": 1024, "intermediate_size": 3584,
        "num_hidden_layers": 24, "num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 256,
        "linear_num_key_heads": 16, "linear_num_value_heads": 16,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25,
                            "mrope_section": [11, 11, 10]},
    },
}  # fmt: skip


def randomise(model: Any) -> None:
    """Keeps activations near 1, so that routing is as varied as the tokens."""
    for name, tensor in model.named_parameters():
        if name.endswith("A_log"):
            tensor.uniform_(-4, 0)
        elif tensor.dim() > 1:
            gain = 0.3 if name.endswith(("o_proj.weight", "out_proj.weight")) else 1
            if model.config.model_type == "granitemoe" and name.endswith(("q_proj.weight", "k_proj.weight")):
                gain = 3  # against its small attention_multiplier
            tensor.normal_(0, gain * tensor.shape[-1] ** -0.5)
    model.get_input_embeddings().weight[:FIRST_WORD] = 0
    # Or the tied head would repeat its input.
    model.model.norm.weight -= 2 * torch.randint_like(model.model.norm.weight, 2)


def convert(converter: Path, model: Path, out: Path, flags: list[str]) -> None:
    """By llama.cpp's own script, which is only told what kind of tokenizer it doesn't know."""
    sys.path[:0] = [str(converter), str(converter / "gguf-py")]
    import convert_hf_to_gguf
    from conversion.base import TextModel

    TextModel.get_vocab_base_pre = lambda *_: "gpt-2"
    sys.argv = ["convert", str(model), "--outfile", str(out), "--outtype", "bf16", *flags]
    convert_hf_to_gguf.main()


def make(name: str, folder: Path, adapters: int, converter: Path) -> None:
    torch.manual_seed(0)
    tokens = {"bos_token_id": FIRST_WORD - 1, "eos_token_id": FIRST_WORD - 1}
    config = AutoConfig.for_model(
        **CONFIGS[name], **tokens, tie_word_embeddings=True, max_position_embeddings=8192
    )
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    randomise(model)
    # For its tokenizer. The config is then written over.
    write_description(folder / "model", Shape(1, 64, 64, 1, 1, config.vocab_size, True, 1e4))
    model.save_pretrained(folder / "model")
    if adapters:
        parameters = ["experts.gate_up_proj", "experts.down_proj"]
        model = get_peft_model(
            model, LoraConfig(r=16, lora_alpha=16, target_modules=[], target_parameters=parameters)
        )
    for index in range(adapters):
        for key, tensor in model.named_parameters():
            if ".lora_" in key:
                tensor.normal_(0, tensor.shape[1] ** -0.5 if ".lora_A." in key else 0.25)
        model.bfloat16().save_pretrained(folder / f"plain-{index}")
    convert(converter, folder / "model", folder / "model.gguf", ["--no-mtp"] if name == "qwen3.5" else [])


def shortfall(logits: Any, answer: list[int]) -> float:
    return float((logits.max(-1).values - logits[range(len(answer)), answer]).mean())


def check(folder: Path) -> None:
    """Prints for each answer how far its tokens lie below the best, what bf16 explains, and how far they lie
    below with no adapter. Each is a mean, since one near tie in routing can move one token a long way."""
    for adapter, prompt, answer in json.load(sys.stdin):
        model = AutoModelForCausalLM.from_pretrained(folder / "model", dtype=torch.float32)
        tokens = torch.tensor([prompt + answer[:-1]])
        exact = plain = model(input_ids=tokens, logits_to_keep=len(answer)).logits[0]
        if adapter:
            model = PeftModel.from_pretrained(model, folder / adapter)
            exact = model(input_ids=tokens, logits_to_keep=len(answer)).logits[0]
        for tensor in model.parameters():
            tensor.data = tensor.data.bfloat16()
        rounded = model(input_ids=tokens, logits_to_keep=len(answer)).logits[0]
        print(
            json.dumps(
                [
                    shortfall(exact, answer),
                    2 * shortfall(exact, rounded.argmax(-1).tolist()) + 0.05,
                    shortfall(plain, answer),
                ]
            )
        )


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    if sys.argv[1] == "make":
        make(sys.argv[2], Path(sys.argv[3]), int(sys.argv[4]), Path(sys.argv[5]))
    else:
        check(Path(sys.argv[2]))
