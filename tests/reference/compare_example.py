"""Compares a running cluster with transformers and PEFT on the example model and its adapters.

    cluster up examples/nodes.yaml --detach
    python tests/reference/compare_example.py [--url http://127.0.0.1:8000] [--model ID --adapters FOLDER]

Needs torch, transformers and peft. The tolerance is derived as in answers.py. Exits 1 on a difference.
"""

import argparse
import json
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from answers import TOLERANCE_IN_NOISES, logprobs, measure_noise
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

ADAPTERS = Path(__file__).resolve().parents[2] / "examples" / "adapters"
QUESTIONS = ["What is the capital of France?", "Why is the sky blue?"]
NEW_TOKENS = 24


def ask(url, name, prompt):
    """The tokens that the cluster generates, and the log-probabilities of all but the prompt's first."""
    body = {"model": name, "prompt": prompt, "max_tokens": NEW_TOKENS, "temperature": 0}
    body |= {"echo": True, "logprobs": 0, "return_token_ids": True}
    request = urllib.request.Request(
        f"{url}/v1/completions", json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    with urllib.request.urlopen(request, timeout=600) as response:
        choice = json.load(response)["choices"][0]
    scores = choice["logprobs"]["token_logprobs"]
    return choice["token_ids"][len(prompt) - len(scores) :], torch.tensor(scores[1:])


def compare(name, model, base, prompt, reply):
    tokens, scores = reply
    sequence = torch.tensor([prompt + tokens])
    expected = logprobs(model, sequence)[0, :-1]
    wanted = expected.gather(1, sequence[0, 1:, None])[:, 0]
    plain = logprobs(base, sequence)[0, :-1].gather(1, sequence[0, 1:, None])[:, 0]
    tolerance = TOLERANCE_IN_NOISES * measure_noise(model, sequence)
    errors = (scores - wanted).abs()
    # By how much PEFT's own choice beats the cluster's: 0 where they agree.
    behind = (expected.max(1).values - wanted)[len(prompt) - 1 :]
    print(
        f"{name:8} {len(errors)} log-probabilities, largest error {errors.max():.4f}, "
        f"root mean square {errors.square().mean().sqrt():.4f}, tolerance {tolerance:.3f}, "
        f"effect {(wanted - plain).abs().max():.1f}, greedy tokens equal {(behind == 0).sum()}/{len(tokens)}"
    )
    return bool(errors.max() <= tolerance and behind.max() <= tolerance)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--name", default="base", help="the base model's name in requests")
    parser.add_argument("--adapters", type=Path, default=ADAPTERS, help="holds a folder for each name")
    options = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
    names = [
        options.name,
        *sorted(config.parent.name for config in options.adapters.glob("*/adapter_config.json")),
    ]
    with ThreadPoolExecutor(len(names) * len(prompts)) as pool:  # all at once, so that they share steps
        replies = {
            name: [pool.submit(ask, options.url, name, prompt) for prompt in prompts] for name in names
        }

    def load():
        return AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).eval()

    base, results = load(), []
    for name in names:
        model = (
            base
            if name == options.name
            else PeftModel.from_pretrained(load(), options.adapters / name).eval()
        )
        for prompt, reply in zip(prompts, replies[name], strict=True):
            results.append(compare(name, model, base, prompt, reply.result()))
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
