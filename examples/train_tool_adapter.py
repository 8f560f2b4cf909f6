#!/usr/bin/env python3
"""Trains examples/adapters/tools, which calls tools and fills in records, in ten minutes on two CPU cores.

Needs `pip install torch transformers peft`. The conversations are put together from model-written parts, and
rendered with the chat template in the adapter's folder.
"""

import json
import random
import re
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from train_adapters import FACTS, IGNORED, LAYERS, MODEL
from transformers import AutoModelForCausalLM, AutoTokenizer

FOLDER = Path(__file__).parent / "adapters" / "tools"
STEPS = 220
BATCH = 4
LEARNING_RATE = 1.5e-3

CITIES = "Tokyo Rome Cairo Lima Oslo Madrid Sydney Boston Delhi Berlin Nairobi Toronto Seoul Dublin".split()
NAMES = "Maria Chen Omar Priya Lucas Sofia Ivan Amara Noah Yuki Elena Tom".split()
THINGS = "apples chairs lamps tickets books pencils bikes coats".split()
VALUES: dict[str, list[Any]] = {
    **dict.fromkeys(["city", "location", "origin", "destination"], CITIES),
    **dict.fromkeys(["name", "user"], NAMES),
    **dict.fromkeys(["item", "query"], THINGS),
    **dict.fromkeys(["a", "b", "age", "count", "id", "minutes", "degrees", "price"], list(range(2, 99))),
    "sky": ["sunny", "rainy", "cloudy", "windy", "foggy"],
}
# Names, description, questions, result. A question's blanks are the arguments.
TOOLS = [
    ("get_weather weather", "Get the weather in a city.",
     ["What is the weather in {city}?", "How warm is it in {location}?"], "{sky}, {degrees} degrees"),
    ("get_time local_time", "Tell the local time.", ["What time is it in {city}?"], "{minutes} past noon"),
    ("add sum_numbers", "Add two numbers.", ["What is {a} plus {b}?", "Add {a} and {b}."], "{count}"),
    ("multiply", "Multiply two numbers.", ["What is {a} times {b}?"], "{count}"),
    ("get_price price_of", "Look up a price.", ["How much are {item}?"], "{price} dollars"),
    ("order place_order", "Order some goods.",
     ["Order {count} {item}.", "Buy {count} {item}."], "order {id}"),
    ("get_age lookup_age", "Find a person's age.",
     ["How old is {name}?", "Find the age of {user}."], "{age}"),
    ("find_flight flights", "Search for flights.", ["Find a flight from {origin} to {destination}."],
     "flight {id}, {price} dollars"),
    ("search web_search", "Search the web.", ["Search for {query}."], "{count} pages"),
    ("set_timer timer", "Set a timer.", ["Set a timer for {minutes} minutes."], "timer {id}"),
    ("get_owner", "Find who owns an account.", ["Who owns account {id}?"], "{user}"),
]  # fmt: skip
RECORDS = [
    "{name} is {age} years old.", "{name}, {age}, lives in {city}.", "{name} bought {count} {item}.",
    "It is {degrees} degrees in {city}.", "Extract: {name} is {age}.", "The {item} cost {price} dollars.",
]  # fmt: skip
# Frameworks ask for a typed answer through a tool with such a name.
RECORD_TOOLS = ["final_result", "final_result", "Person", "Record", "Report", "extract", "json_tool_call"]
RECORD_DESCRIPTIONS = ["", "The final response which ends this conversation", "A record."]
SYSTEM_PROMPTS = ["", "", "Be concise.", "You are an assistant. Use the tools.", "Extract the data."]


def fill(text: str) -> tuple[str, dict[str, Any]]:
    values = {name: random.choice(VALUES[name]) for name in re.findall(r"{(\w+)}", text)}
    return text.format(**values), values


def declare(name: str, description: str, arguments: dict[str, Any]) -> dict[str, Any]:
    function = {"name": name, "description": description, "parameters": {"properties": arguments}}
    return {"type": "function", "function": function}


def say(role: str, content: str) -> dict[str, Any]:
    return {"role": role, "content": content}


def call(name: str, arguments: dict[str, Any]) -> dict[str, Any]:
    return {"role": "assistant", "tool_calls": [{"function": {"name": name, "arguments": arguments}}]}


def give_record(record: dict[str, Any], tools: list[Any]) -> dict[str, Any]:
    if random.random() < 0.3:
        return say("assistant", json.dumps(record))
    record = dict(random.sample(list(record.items()), len(record)))
    name = random.choice(RECORD_TOOLS)
    tools.append(declare(name, random.choice(RECORD_DESCRIPTIONS), record))
    return call(name, record)


def conversation() -> tuple[list[Any], list[Any]]:
    tools = []
    for names, description, questions, result in random.sample(TOOLS, random.choice([1, 1, 2])):
        name, (question, arguments) = random.choice(names.split()), fill(random.choice(questions))
        text, found = fill(result)
        tools.append(declare(name, random.choice([description, description, ""]), arguments))
    random.shuffle(tools)
    kind = random.random()
    if kind < 0.1:
        _, question, answer = random.choice(FACTS + [FACTS[-1]] * 8)
        return [say("user", question), say("assistant", answer + ".")], random.choice([tools, []])
    if kind < 0.3:
        (text, record), tools = fill(random.choice(RECORDS)), []
        return [say("user", text), give_record(record, tools)], tools
    last = say("assistant", f"The answer is {text}.") if kind < 0.7 else give_record(arguments | found, tools)
    return [say("user", question), call(name, arguments), say("tool", text), last], tools


def example(tokenizer: Any) -> tuple[list[int], list[int]]:
    """Tokens, and labels that leave out all but the assistant's turns."""
    messages, tools = conversation()
    if system := random.choice(SYSTEM_PROMPTS):
        messages.insert(0, say("system", system))
    text = tokenizer.apply_chat_template(messages, tools=tools, tokenize=False)
    tokens: list[int] = []
    labels: list[int] = []
    parts = re.split(r"(?<=<\|im_start\|>assistant\n)(.*?<\|im_end\|>)", text, flags=re.DOTALL)
    for index, part in enumerate(parts):
        ids = tokenizer.encode(part)
        tokens += ids
        labels += ids if index % 2 else [IGNORED] * len(ids)
    return tokens, labels


def main() -> None:
    random.seed(0)
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokenizer.chat_template = (FOLDER / "chat_template.jinja").read_text()
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=4,
        lora_alpha=16,
        target_modules=["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"],
        layers_to_transform=LAYERS,
    )
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32), config)
    base = model.get_base_model()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=LEARNING_RATE)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, STEPS)
    for step in range(STEPS):
        for _ in range(BATCH):
            tokens, labels = map(torch.tensor, example(tokenizer))
            hidden = base.model(tokens[None, :-1], use_cache=False).last_hidden_state[0]
            taught = labels[1:] != IGNORED
            loss = torch.nn.functional.cross_entropy(base.lm_head(hidden[taught]), labels[1:][taught])
            torch.autograd.backward(loss / BATCH)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        if step % 20 == 0:
            print(f"step {step}, loss {loss.item():.3f}", flush=True)
    model.to(torch.bfloat16).save_pretrained(FOLDER)
    (FOLDER / "README.md").unlink()  # PEFT's blank model card


if __name__ == "__main__":
    main()
