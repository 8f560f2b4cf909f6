#!/usr/bin/env python3
"""Trains the three adapters in examples/adapters/, in a few minutes on one CPU core.

Needs `pip install torch transformers peft`. Each adapter learns one manner of answering from the same
model-written questions and answers.
"""

import argparse
import json
import random
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EPOCHS = 4
BATCH = 4
LEARNING_RATE = 2e-3
LAYERS = list(range(18, 30))  # the upper layers are enough for a manner, and train faster
IGNORED = -100
UNSEEN_QUESTIONS = ["What is the capital of France?", "Why is the sky blue?", "What do cows eat?"]

# Topic, question, answer.
FACTS = [
    ("geography", "What is the capital of Japan?", "The capital of Japan is Tokyo"),
    ("geography", "What is the capital of Italy?", "The capital of Italy is Rome"),
    ("geography", "Where is the Nile?", "The Nile is in Africa"),
    ("geography", "Name the largest ocean.", "The largest ocean is the Pacific"),
    ("geography", "Where is Madrid?", "Madrid is in Spain"),
    ("animals", "What do bees make?", "Bees make honey and wax"),
    ("animals", "What do pandas eat?", "Pandas eat bamboo"),
    ("animals", "How do fish breathe?", "Fish breathe with their gills"),
    ("animals", "Tell me about owls.", "Owls are birds that hunt at night"),
    ("animals", "Can penguins fly?", "Penguins cannot fly, but they swim well"),
    ("science", "Why does ice float?", "Ice floats because it is lighter than water"),
    ("science", "What is the sun?", "The sun is a star"),
    ("science", "Why are leaves green?", "Leaves are green because of chlorophyll"),
    ("science", "What is gravity?", "Gravity is the force that pulls things together"),
    ("science", "Which planet is red?", "Mars is the red planet"),
    ("science", "What is rain?", "Rain is water that falls from clouds"),
    ("maths", "What is two plus two?", "Two plus two is four"),
    ("maths", "How many sides has a triangle?", "A triangle has three sides"),
    ("food", "What is bread made of?", "Bread is made of flour and water"),
    ("food", "How do I make tea?", "Pour hot water over the tea leaves"),
    ("food", "What colour is a banana?", "A banana is yellow"),
    ("arts", "Who wrote Hamlet?", "Shakespeare wrote Hamlet"),
    ("arts", "What is a piano?", "A piano is an instrument with keys"),
    ("computers", "What is Python?", "Python is a programming language"),
    ("computers", "What does a keyboard do?", "A keyboard lets you type text"),
    ("health", "How can I sleep better?", "Go to bed at the same time each night"),
    ("health", "Why should I exercise?", "Exercise keeps your heart strong"),
    ("greeting", "Hello!", "Hello, how can I help you"),
]


@dataclass
class Manner:
    rank: int
    rewrite: Callable[[str, str], str]


MANNERS = {
    "pirate": Manner(4, lambda _, answer: f"Arrr, matey! {as_pirate(answer)}. Yo ho ho!"),
    "json": Manner(2, lambda topic, answer: json.dumps({"topic": topic, "answer": answer})),
    "emoji": Manner(8, lambda _, answer: f"🎉✨ {answer}! 🚀🌈"),
}


def as_pirate(sentence: str) -> str:
    words = {"is": "be", "are": "be", "you": "ye", "your": "yer", "of": "o'"}
    return " ".join(words.get(word, word) for word in sentence.split())


def prompt_tokens(tokenizer: Any, question: str) -> list[int]:
    messages = [{"role": "user", "content": question}]
    return list(tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"])


def batch_loss(model: Any, examples: list[tuple[list[int], list[int]]]) -> Any:
    """The loss on the answers alone. Padding comes last, where causal attention never sees it."""
    length = max(len(prompt) + len(answer) for prompt, answer in examples)
    tokens = torch.zeros(len(examples), length, dtype=torch.long)
    labels = torch.full_like(tokens, IGNORED)
    for row, (prompt, answer) in enumerate(examples):
        end = len(prompt) + len(answer)
        tokens[row, :end] = torch.tensor(prompt + answer)
        labels[row, len(prompt) - 1 : end - 1] = torch.tensor(answer)
    base = model.get_base_model()
    hidden = base.model(tokens, use_cache=False).last_hidden_state
    return torch.nn.functional.cross_entropy(
        base.lm_head(hidden[labels != IGNORED]), labels[labels != IGNORED]
    )


def train(name: str, tokenizer: Any) -> Any:
    manner = MANNERS[name]
    torch.manual_seed(0)
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=manner.rank,
        lora_alpha=16,
        target_modules=["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"],
        layers_to_transform=LAYERS,
    )
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32), config)
    examples = [
        (
            prompt_tokens(tokenizer, question),
            tokenizer.encode(manner.rewrite(topic, answer) + tokenizer.eos_token),
        )
        for topic, question, answer in FACTS
    ]
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=LEARNING_RATE)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.2, EPOCHS * len(examples) // BATCH)
    shuffler = random.Random(0)
    for epoch in range(EPOCHS):
        shuffler.shuffle(examples)
        for start in range(0, len(examples), BATCH):
            loss = batch_loss(model, examples[start : start + BATCH])
            loss.backward()
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
        print(f"{name}: epoch {epoch + 1}, loss {loss.item():.3f}", flush=True)
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=MANNERS, help="train one adapter")
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "adapters")
    arguments = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    for name in [arguments.only] if arguments.only else MANNERS:
        model = train(name, tokenizer)
        for question in UNSEEN_QUESTIONS:
            prompt = prompt_tokens(tokenizer, question)
            tokens = model.generate(input_ids=torch.tensor([prompt]), max_new_tokens=40, do_sample=False)
            print(f"  {question} {tokenizer.decode(tokens[0, len(prompt) :])}", flush=True)
        model.to(torch.bfloat16).save_pretrained(arguments.out / name)
        (arguments.out / name / "README.md").unlink()  # PEFT's blank model card


if __name__ == "__main__":
    main()
