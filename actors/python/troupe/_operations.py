"""Each call of a client, written once for both kinds. It yields whenever it must wait for a result."""

import math
import os
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from typing import Any, TypeVar, Unpack

from . import _native
from ._errors import InvalidError, UnavailableError
from ._link import Calls, Result
from ._requests import Options, Prompt, PromptOptions, as_list, given, request_of, take_prompt
from ._results import Adapter, Answer, adapter_of
from ._weights import files_of

T = TypeVar("T")
Steps = Generator[None, tuple[int, Result], T]
Rows = list[list[float]]

# A quarter of the answers that a front lets wait.
_MOST_OPEN_ANSWERS = 1024


def _ask(calls: Calls, method: str, *arguments: object) -> Steps[Any]:
    calls.begin(method, *arguments)
    _, result = yield
    return result["value"]


def _run_all(
    calls: Calls, requests: list[dict[str, Any]], n: int, take: Callable[[int, Result], None]
) -> Steps[None]:
    """`take` gets each update, with the index of its request."""
    indices: dict[int, int] = {}
    while len(indices) < len(requests) or calls:
        while (index := len(indices)) < len(requests) and len(calls) * n < _MOST_OPEN_ANSWERS:
            indices[calls.begin("generate", requests[index] | {"n": n})] = index
        tag, update = yield
        take(indices[tag], update)


def _answers(calls: Calls, requests: list[dict[str, Any]], n: int) -> Steps[list[list[Answer]]]:
    groups: list[list[Answer]] = [[] for _ in requests]

    def take(index: int, update: Result) -> None:
        groups[index] += [Answer() for _ in range(n - len(groups[index]))]
        groups[index][update["choice"]]._add(update)

    yield from _run_all(calls, requests, n, take)
    return groups


def _values(calls: Calls, prompts: Iterable[Prompt], output: str, options: PromptOptions) -> Steps[Rows]:
    requests = [request_of(prompt, options, PromptOptions) for prompt in _each(prompts)]
    for request in requests:
        if chat := request["prompt"].get("chat"):
            # Nothing is generated, so by default the chat is read as it stands.
            chat["add_generation_prompt"] = options.get("add_generation_prompt") or False
    rows: Rows = [[] for _ in requests]

    def take(index: int, update: Result) -> None:
        if finish := update["finish"]:
            if finish["reason"] == "aborted":
                raise UnavailableError("the request was aborted")
            rows[index] = finish["values"]

    yield from _run_all(calls, [request | {"output": output} for request in requests], 1, take)
    return rows


def _each(prompts: Iterable[Prompt]) -> Iterable[Prompt]:
    if isinstance(prompts, str):
        raise InvalidError("prompts is a list of prompts, not one", "prompts")
    return prompts


def generate(calls: Calls, prompt: Prompt, **options: Unpack[Options]) -> Steps[Answer]:
    """One whole answer."""
    return (yield from _answers(calls, [request_of(prompt, options)], 1))[0][0]


def sample(
    calls: Calls, prompts: Iterable[Prompt], *, n: int = 1, **options: Unpack[Options]
) -> Steps[list[list[Answer]]]:
    """`n` answers to each prompt, all batched. With a seed, answer j of prompt i has seed + i * n + j."""
    requests = [request_of(prompt, options) for prompt in _each(prompts)]
    if (seed := options.get("seed")) is not None:
        for index, request in enumerate(requests):
            request["sampling"]["seed"] = seed + index * n
    return (yield from _answers(calls, requests, n))


def classify(calls: Calls, prompts: Iterable[Prompt], **options: Unpack[PromptOptions]) -> Steps[Rows]:
    """For each prompt, the logits of a SEQ_CLS adapter's classes. A reward model has one."""
    return (yield from _values(calls, prompts, "scores", options))


def embed(
    calls: Calls, prompts: Iterable[Prompt], *, normalize: bool = True, **options: Unpack[PromptOptions]
) -> Steps[Rows]:
    """For each prompt, the final hidden state of its last token, by default scaled to length 1."""
    rows = yield from _values(calls, prompts, "vector", options)
    if not normalize:
        return rows
    lengths = [math.hypot(*row) or 1 for row in rows]
    return [[value / length for value in row] for row, length in zip(rows, lengths, strict=True)]


def tokenize(calls: Calls, prompt: Prompt, **options: Unpack[PromptOptions]) -> Steps[list[int]]:
    fields = take_prompt(prompt, given(options, PromptOptions))
    return list((yield from _ask(calls, "tokenize", options.get("model") or "", fields))["token_ids"])


def detokenize(
    calls: Calls, token_ids: Sequence[int], *, model: str | None = None, skip_special_tokens: bool = False
) -> Steps[str]:
    return str((yield from _ask(calls, "detokenize", model or "", as_list(token_ids), skip_special_tokens)))


def push(
    calls: Calls,
    name: str,
    adapter: object,
    config: Mapping[str, Any] | object | None = None,
    *,
    peft_name: str | None = None,
    replace: bool = False,
    stage: bool = False,
    note: str = "",
) -> Steps[Adapter]:
    """Stores an adapter under a name. When it returns, every later request for the name gets it.

    `adapter` is a PEFT model, a dict of arrays by PEFT's keys, a folder on this machine, or an hf:// or s3://
    source. A dict needs `config`. `peft_name` chooses among a model's adapters. With `replace` a name that
    exists gets a new version, and with `stage` one that takes no traffic yet.
    """
    fields: dict[str, Any] = {"name": name, "replace": replace, "stage": stage, "note": note}
    if not isinstance(adapter, str | os.PathLike):
        fields["files"] = files_of(adapter, config, peft_name)
    elif config is not None or peft_name is not None:
        raise InvalidError("a folder or a source takes no config or peft_name", "adapter")
    elif isinstance(adapter, str) and adapter.startswith(("hf://", "s3://")):
        fields["source"] = adapter
    else:
        fields["files"] = _native.read_folder(adapter)
    return adapter_of((yield from _ask(calls, "add_adapter", fields)))


def roll_back(calls: Calls, name: str, version: int = 0) -> Steps[Adapter]:
    """Points the name at a version, by default the one that was live before."""
    return adapter_of((yield from _ask(calls, "roll_back_adapter", name, version)))


def split_traffic(calls: Calls, name: str, weights: Mapping[int, float]) -> Steps[list[Adapter]]:
    """Shares the name's requests among its versions, and returns those. One weight makes a version live."""
    shares = [{"version": version, "weight": weight} for version, weight in weights.items()]
    return list(map(adapter_of, (yield from _ask(calls, "split_traffic", name, shares))["versions"]))


def remove(calls: Calls, name: str) -> Steps[None]:
    """Forgets the name and its versions. Running requests finish."""
    yield from _ask(calls, "remove_adapter", name)


def adapters(calls: Calls) -> Steps[list[Adapter]]:
    """The live version of each name, by name."""
    found: list[Adapter] = []
    after = ""
    while True:
        page = yield from _ask(calls, "list_adapters", after)
        found += map(adapter_of, page["adapters"])
        if not (after := page["next"]):
            return found


def status(calls: Calls) -> Steps[dict[str, Any]]:
    """The nodes, workers, pools and caches, with the fields of <troupe/status.h>."""
    return dict((yield from _ask(calls, "status")))
