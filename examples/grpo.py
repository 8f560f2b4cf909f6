#!/usr/bin/env python3
"""Teaches SmolLM2 by GRPO to answer sums briefly. Troupe samples, and PyTorch only learns.

    pip install torch transformers peft dist/troupe-*.whl
    cluster up examples/nodes.yaml --detach
    python examples/grpo.py examples/nodes.yaml

It takes a few minutes on two CPU cores.
"""

import argparse
import copy
import random
import re
from typing import Any

import torch
import troupe
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NAME = "sums"
QUESTIONS = 4  # in a step
ANSWERS = 8  # to each
MAX_TOKENS = 12
TEMPERATURE = 0.9
LEARNING_RATE = 2e-3

Group = list[troupe.Answer]


def question(a: int, b: int) -> list[dict[str, str]]:
    return [{"role": "system", "content": "Add."}, {"role": "user", "content": f"What is {a} + {b}?"}]


def reward(answer: troupe.Answer, right: int) -> float:
    """1 for the right number alone, less the longer it takes to say so, and 0 for any other."""
    numbers = re.findall(r"\d+", answer.text)
    if not numbers or int(numbers[-1]) != right:
        return 0.0
    return 1 - (len(answer.token_ids) - 2) / MAX_TOKENS


def padded(rows: list[Any]) -> torch.Tensor:
    return torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], batch_first=True)


def logprobs(model: torch.nn.Module, group: Group) -> torch.Tensor:
    """Of the group's tokens at the sampler's temperature, with zeros after each answer's end."""
    tokens = padded([answer.token_ids for answer in group])
    prompt = torch.tensor(group[0].prompt_token_ids).expand(len(group), -1)
    inputs = torch.cat([prompt, tokens[:, :-1]], dim=1)
    logits = model(input_ids=inputs, logits_to_keep=tokens.shape[1], use_cache=False).logits
    scores = (logits.float() / TEMPERATURE).log_softmax(-1).gather(2, tokens[:, :, None])[:, :, 0]
    return scores * padded([[1.0] * len(answer.token_ids) for answer in group])


def distance(differences: list[torch.Tensor], groups: list[Group]) -> float:
    """The root mean square, over the answers' tokens."""
    tokens = sum(len(answer.token_ids) for group in groups for answer in group)
    return float((sum(each.square().sum().item() for each in differences) / tokens) ** 0.5)


def learn(model: torch.nn.Module, group: Group, rewards: torch.Tensor) -> torch.Tensor:
    """Adds the group's gradient. Returns how far the sampler's log-probabilities are from the trainer's."""
    scores = logprobs(model, group)
    difference = scores.detach() - padded([answer.logprobs for answer in group])
    advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
    # The ratio corrects for what the sampler rounds otherwise.
    loss = -(advantages[:, None] * difference.exp().clamp(max=2) * scores).sum()
    (loss / (QUESTIONS * ANSWERS * MAX_TOKENS)).backward()
    return difference


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cluster", help="the nodes.yaml of a running cluster that serves SmolLM2")
    parser.add_argument("--steps", type=int, default=16)
    arguments = parser.parse_args()
    random.seed(0)
    torch.manual_seed(0)

    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=8,
        lora_alpha=16,
        target_modules=["q_proj", "v_proj", "up_proj", "down_proj"],
        layers_to_transform=list(range(20, 30)),  # the upper layers are enough, and train faster
    )
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32), config)
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=LEARNING_RATE)

    with troupe.Client(arguments.cluster) as client:
        for step in range(arguments.steps):
            # When this returns, every node answers with the new version. No cache needs to be reset.
            version = client.push(NAME, model, replace=True).version
            sums = [(random.randint(1, 4), random.randint(1, 5)) for _ in range(QUESTIONS)]
            groups = client.sample(
                [question(a, b) for a, b in sums],
                model=NAME,
                n=ANSWERS,
                max_tokens=MAX_TOKENS,
                temperature=TEMPERATURE,
                processed_logprobs=True,
                seed=1000 * step,
            )
            rewards = torch.tensor(
                [[reward(each, a + b) for each in group] for group, (a, b) in zip(groups, sums, strict=True)]
            )
            differences = [learn(model, group, own) for group, own in zip(groups, rewards, strict=True)]
            line = f"version {version}: reward {rewards.mean():.2f}, {groups[0][0].text!r}"
            line += f"; the sampler is off by {distance(differences, groups):.3f}"
            if step % 5 == 0:
                with torch.no_grad():
                    rough = copy.deepcopy(model).to(torch.bfloat16)
                    noise = [logprobs(rough, group) - logprobs(model, group) for group in groups]
                line += f", and PyTorch in bf16 by {distance(noise, groups):.3f}"
            print(line, flush=True)
            torch.nn.utils.clip_grad_norm_(trained, 1.0)
            optimizer.step()
            optimizer.zero_grad()
        client.push(NAME, model, replace=True)


if __name__ == "__main__":
    main()
