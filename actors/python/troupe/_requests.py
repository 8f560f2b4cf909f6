"""From a prompt and its options to the fields of the client's Request."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, Protocol, TypedDict

from ._errors import InvalidError


class _Array(Protocol):
    def tolist(self) -> Any: ...


Prompt = str | Sequence[int] | _Array | Sequence[Mapping[str, Any]]
"""Text, token ids, or the messages of a chat."""


class PromptOptions(TypedDict, total=False):
    model: str | None
    """An adapter's name, or NAME@3 for one version. Default: the base model."""
    add_special_tokens: bool | None
    """Such as BOS. Default: for text, but not for a chat."""
    truncate: int | None
    """Keeps only the prompt's last so many tokens."""
    tools: Sequence[Mapping[str, Any]] | None
    """For a chat's template. The answer is plain text."""
    chat_template_kwargs: Mapping[str, Any] | None
    add_generation_prompt: bool | None
    continue_final_message: bool | None


class Options(PromptOptions, total=False):
    """None is the same as leaving one out."""

    max_tokens: int | None
    """Default: until the context is full. 0 only scores the prompt."""
    min_tokens: int | None
    temperature: float | None
    """Default: 1. With 0, always the most likely token."""
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    frequency_penalty: float | None
    presence_penalty: float | None
    seed: int | None
    logit_bias: Mapping[int, float] | None
    allowed_token_ids: Sequence[int] | None
    bad_words: Sequence[str] | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    ignore_eos: bool | None
    include_stop: bool | None
    """The text ends with the stop string or token, not before it."""
    skip_special_tokens: bool | None
    top_logprobs: int | None
    """How many alternatives to give for each token; at most 100."""
    processed_logprobs: bool | None
    """Log-probabilities are those after penalties, temperature and filters, not the model's own."""
    score_prompt: bool | None
    """Also gives the log-probabilities of the prompt's tokens."""
    json_schema: Mapping[str, Any] | str | None
    """The answer fits this, or else one of the next three."""
    regex: str | None
    choices: Sequence[str] | None
    grammar: str | None
    prediction: str | None
    """Text that the answer will probably be. It changes only the speed."""
    priority: int | None
    """The lowest goes first."""
    cache_salt: str | None
    """Only requests with the same salt share cached prefixes."""
    user: str | None
    """Where a name's traffic is split, requests with the same user stay on one side."""


_CHAT = ["tools", "chat_template_kwargs", "add_generation_prompt", "continue_final_message"]
_SAMPLING = ["temperature", "top_k", "top_p", "min_p", "seed"]
_PENALTIES = ["repetition_penalty", "frequency_penalty", "presence_penalty"]
_CONSTRAINTS = ["json_schema", "regex", "choices", "grammar"]


def given(options: Mapping[str, object], known: type) -> dict[str, Any]:
    """The options that are not None. Refuses one that the TypedDict `known` lacks."""
    for name in options.keys() - known.__required_keys__ - known.__optional_keys__:  # type: ignore[attr-defined]
        raise TypeError(f"unexpected keyword argument {name!r}")
    return {name: value for name, value in options.items() if value is not None}


def _take(options: dict[str, Any], names: Sequence[str]) -> dict[str, Any]:
    return {name: options.pop(name) for name in names if name in options}


def _as_json(value: object, field: str) -> str:
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise InvalidError(f"{field} can't be written as JSON: {error}", field) from None


def as_list(values: Any) -> Any:
    return values.tolist() if hasattr(values, "tolist") else values


def take_prompt(prompt: Any, options: dict[str, Any]) -> dict[str, Any]:
    """Removes from `options` those that it uses."""
    fields = _take(options, ["add_special_tokens", "truncate"])
    chat = _take(options, _CHAT)
    prompt = as_list(prompt)
    if not isinstance(prompt, str | list | tuple | range):
        raise InvalidError(f"a prompt is text, token ids or messages, not {type(prompt).__name__}", "prompt")
    if prompt and isinstance(prompt[0], Mapping):
        chat["messages"] = _as_json(prompt, "prompt")
        for option, field in [("tools", "tools"), ("chat_template_kwargs", "template_kwargs")]:
            if option in chat:
                chat[field] = _as_json(chat.pop(option), option)
        chat.setdefault("add_generation_prompt", not chat.get("continue_final_message"))
        return fields | {"chat": chat}
    for name in chat:
        raise InvalidError(f"{name} needs a prompt that is a list of messages", name)
    return fields | {"text" if isinstance(prompt, str) else "token_ids": prompt}


def _take_constraint(options: dict[str, Any]) -> dict[str, Any] | None:
    constraints = _take(options, _CONSTRAINTS)
    if not constraints:
        return None
    (name, value), *others = constraints.items()
    if others:
        raise InvalidError(f"give only one of {' and '.join(constraints)}", name)
    if name == "choices":
        return {"kind": "choice", "choices": value, "field": name}
    if name == "json_schema" and not isinstance(value, str):
        value = _as_json(value, name)
    return {"kind": name, "text": value, "field": name}


def request_of(prompt: Prompt, options: Mapping[str, object], known: type = Options) -> dict[str, Any]:
    request = given(options, known)
    sampling = _take(request, _SAMPLING + _PENALTIES)
    biases = request.pop("logit_bias", {})
    sampling["logit_bias"] = [{"token": token, "bias": bias} for token, bias in biases.items()]
    if isinstance(request.get("stop"), str):
        request["stop"] = [request["stop"]]
    request["prompt"] = take_prompt(prompt, request)
    request["constraint"] = _take_constraint(request)
    return request | {"model": {"name": request.get("model")}, "sampling": sampling}
