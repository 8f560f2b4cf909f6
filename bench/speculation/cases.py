"""The kinds of work: their requests, adapters and targets."""

import json
import re
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import cycle
from pathlib import Path

from bench.common.servers import ROOT
from bench.speculation.prompts import Edit, Prompts

EXAMPLES = ROOT / "examples" / "adapters"
# At full strength these answer anything in one sentence. Weaker, they cost as much and leave the length be.
WEAKENED, STRENGTH = ("pirate", "emoji", "json"), 1 / 8
EXTRACTOR = "tools"
CHAT_TOKENS, STREAM_TOKENS, MOST_TOKENS = 96, 48, 128


@dataclass(frozen=True)
class Request:
    body: Mapping[str, object]
    original: str = ""  # the text that the answer should mostly copy

    def with_fields(self, **fields: object) -> "Request":
        return replace(self, body={**self.body, **fields})


@dataclass(frozen=True)
class Case:
    title: str
    target: float
    requests: list[Request]
    at_once: bool = False
    predicted: bool = False


def write_adapters(folder: Path) -> dict[str, Path]:
    for name in WEAKENED:
        file = shutil.copytree(EXAMPLES / name, folder / name) / "adapter_config.json"
        config = json.loads(file.read_text())
        file.write_text(json.dumps(config | {"lora_alpha": config["lora_alpha"] * STRENGTH}))
    return {name: folder / name for name in WEAKENED} | {EXTRACTOR: EXAMPLES / EXTRACTOR}


def chat(question: str, tokens: int, adapter: str = WEAKENED[0], opening: str = "") -> Request:
    messages = [{"role": "user", "content": question}]
    body = {"model": adapter, "messages": messages, "max_tokens": tokens, "temperature": 0}
    if opening:
        messages.append({"role": "assistant", "content": opening})
        body |= {"continue_final_message": True, "add_generation_prompt": False}
    return Request(body)


def edit_paragraph(edit: Edit) -> Request:
    """So small a model would copy the old word too, and an exact copy is easier to draft than an edit."""
    question = f'Repeat this text exactly, but replace "{edit.old}" with "{edit.new}".\n\n{edit.text}'
    return replace(chat(question, MOST_TOKENS), original=edit.text).with_fields(bad_words=[edit.old])


def edit_function(edit: Edit) -> Request:
    """The answer begins with the new signature, or else the model would keep the old name."""
    signature, body = edit.text.split("\n", 1)
    question = (
        f"Rename the parameter {edit.old} to {edit.new} and return the complete Python code.\n\n"
        f"```python\n{edit.text}\n```"
    )
    opening = "```python\n" + re.sub(rf"\b{edit.old}\b", edit.new, signature)
    return replace(chat(question, MOST_TOKENS, opening=opening), original=body).with_fields(stop=["```"])


def extract(paragraph: str, fields: Mapping[str, str]) -> Request:
    schema = {
        "type": "object",
        "properties": {name: {"type": kind} for name, kind in fields.items()},
        "required": list(fields),
        "additionalProperties": False,
    }
    return chat(f"Extract the record as JSON.\n\n{paragraph}", MOST_TOKENS, EXTRACTOR).with_fields(
        response_format={"type": "json_schema", "json_schema": {"name": "record", "schema": schema}}
    )


def cases_of(prompts: Prompts) -> dict[str, Case]:
    predicted = [chat(question, CHAT_TOKENS) for question in prompts.predicted]
    edits = [*map(edit_paragraph, prompts.paragraphs), *map(edit_function, prompts.functions)]
    records = [extract(paragraph, prompts.fields) for paragraph in prompts.records]
    streams = [chat(text, STREAM_TOKENS, adapter) for text, adapter in zip(prompts.streams, cycle(WEAKENED))]
    return {
        "prediction": Case("A right `prediction`", 3, predicted, predicted=True),
        "edit": Case("A paragraph or a function with a small edit", 2, edits),
        "extract": Case(f"A record of {len(prompts.fields)} fields, in a schema", 1.5, records),
        "chat": Case("Open chat", 0.97, [chat(question, CHAT_TOKENS) for question in prompts.chat]),
        "streams": Case(f"Open chat, {len(streams)} streams", 0.97, streams, at_once=True),
    }
