"""What the scripts for each quantising tool share: calibration text, and the answers for a checkpoint.

The answers are those of transformers and PEFT in fp32 on the dequantised weights. Activations and the KV
cache stay unquantised, whatever the checkpoint says of them.
"""

import pickle
import random
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from answers import LEAST_EFFECT_IN_TOLERANCES, distance, draw_prompts, logprobs, make_answers
from make_peft_data import DATA, make_named, prepare, report, seed, write_answers
from peft import PeftModel
from routing import in_bf16
from safetensors.torch import load_file, save_file
from tiny_models import load_model
from tiny_tokenizer import make_tokenizer

TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "generation_config.json")
TOOL_FILES = ("config.json", "model.safetensors", "quantize_config.json", "hf_quant_config.json")
# Rounding to four bits stays well under this, and a misread layout does not.
MOST_RELATIVE_LOSS = 0.7
DRAWS = 4


@dataclass
class Checkpoint:
    name: str
    write: Callable  # (base folder, new folder)
    dequantise: Callable  # (folder) -> fp32 weights, under the keys and in the shapes of the base's
    base: str = "llama"
    adapters: tuple = ("r5",)
    sample: str = "model.layers.0.mlp.down_proj.weight"  # goes into dequantised.safetensors


def calibration_prompts():
    rng = random.Random(0)
    return torch.cat([draw_prompts(make_tokenizer(), 64, "", rng) for _ in range(2)])


def tensors_of(folder):
    return load_file(Path(folder, "model.safetensors"))


def load_dequantised(checkpoint, weights):
    stored = tensors_of(checkpoint.name) | weights  # the plain tensors too, since AWQ rescales norms
    tensors = {key: stored[key].float().contiguous() for key in tensors_of(checkpoint.base)}
    assert weights.keys() <= tensors.keys()
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(Path(checkpoint.base, "config.json"), folder)
        save_file(tensors, Path(folder, "model.safetensors"), metadata={"format": "pt"})
        return load_model(folder)


def check_loss(checkpoint, model):
    prompts = calibration_prompts()[:4]
    plain = logprobs(load_model(checkpoint.base), prompts)
    loss = ((logprobs(model, prompts) - plain).std() / plain.std()).item()
    print(f"{checkpoint.name:32} relative loss {loss:.3f}", flush=True)
    assert 0 < loss < MOST_RELATIVE_LOSS


def answer(name, model, without, least_effect):
    seed(name)
    drawn = []
    for _ in range(DRAWS):
        drawn.append(make_answers(model, make_tokenizer(), (53, 7)))
        torch.manual_seed(torch.initial_seed() + 1)
    # A few prompts are so touchy that PyTorch's own bf16 misses the tolerance on them.
    answers = min(drawn, key=lambda answers: distance(answers, in_bf16(model)))
    effect = distance(answers, without)
    report(name, answers, effect)
    assert effect > least_effect
    return answers


def sample_of(key, weights):
    if key in weights:
        return weights[key]
    experts, expert, projection, _ = key.rsplit(".", 3)  # gpt-oss stacks its experts, transposed
    return weights[f"{experts}.{projection}"][int(expert)].T


def write_folder(checkpoint):
    """Keeps the tool's weights and settings, without its logs."""
    folder = Path(checkpoint.name)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    with tempfile.TemporaryDirectory() as written:
        checkpoint.write(checkpoint.base, written)
        for path in Path(written).iterdir():
            if path.name in TOOL_FILES:
                shutil.copyfile(path, folder / path.name)
    for file in TOKENIZER_FILES:
        shutil.copyfile(Path(checkpoint.base, file), folder / file)


def make(checkpoint):
    name = checkpoint.name
    seed(name)
    write_folder(checkpoint)
    weights = checkpoint.dequantise(name)
    sample = sample_of(checkpoint.sample, weights).bfloat16().contiguous()
    save_file({checkpoint.sample: sample}, Path(name, "dequantised.safetensors"))

    # Tools patch transformers' classes, after which PEFT would miss an adapter's experts.
    task = vars(replace(checkpoint, write=None, dequantise=None)), weights
    subprocess.run([sys.executable, Path(__file__).resolve()], input=pickle.dumps(task), check=True)


def answer_all(checkpoint, weights):
    name = checkpoint.name
    base = load_dequantised(checkpoint, weights)
    check_loss(checkpoint, base)
    answers = {"base": answer(name, base, load_model(checkpoint.base), 0) | {"adapters": checkpoint.base}}
    for adapter in checkpoint.adapters:
        folder = DATA / "adapters" / checkpoint.base / adapter
        model = PeftModel.from_pretrained(load_dequantised(checkpoint, weights), folder).eval()
        answers[adapter] = answer(f"{name}/{adapter}", model, base, LEAST_EFFECT_IN_TOLERANCES)
    write_answers(name, answers)


def make_chosen(checkpoints):
    make_named(checkpoints, make)


if __name__ == "__main__":
    prepare()
    fields, dequantised = pickle.load(sys.stdin.buffer)
    answer_all(Checkpoint(**fields), dequantised)
