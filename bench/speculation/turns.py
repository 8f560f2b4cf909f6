"""Sends one case's requests to one cluster, and times their streams."""

import json
import re
import time
import urllib.error
import urllib.request
import uuid
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from bench.common.servers import DIRECT, BenchError
from bench.speculation.cases import Case, Request


@dataclass(frozen=True)
class Answer:
    text: str
    tokens: list[int]
    seconds: float
    later_tokens: int  # after the first event that had any
    later_seconds: float


@dataclass(frozen=True)
class Turn:
    answers: list[Answer]
    steps: int

    @property
    def tokens(self) -> int:
        return sum(len(answer.tokens) for answer in self.answers)

    @property
    def rate(self) -> float:
        """Of one stream, after its first token."""
        seconds = sum(answer.later_seconds for answer in self.answers)
        return sum(answer.later_tokens for answer in self.answers) / seconds

    @property
    def whole_rate(self) -> float:
        return self.tokens / sum(answer.seconds for answer in self.answers)


def ask(port: int, request: Request) -> Answer:
    body = json.dumps({**request.body, "stream": True, "return_token_ids": True}).encode()
    url, headers = f"http://127.0.0.1:{port}/v1/chat/completions", {"Content-Type": "application/json"}
    sent = time.monotonic()
    try:
        with DIRECT.open(urllib.request.Request(url, body, headers), timeout=600) as reply:
            # Parsing waits until the end, since this process shares the worker's cores.
            lines = [(time.monotonic(), line) for line in reply if line.startswith(b"data: {")]
    except urllib.error.HTTPError as error:
        raise BenchError(f"a request got {error.code}: {error.read().decode(errors='replace')}") from error

    text = ""
    arrivals: list[tuple[float, list[int]]] = []
    for came, line in lines:
        event = json.loads(line.removeprefix(b"data: "))
        if "error" in event:
            raise BenchError(f"a stream failed: {event['error']}")
        for choice in event["choices"]:
            text += choice["delta"].get("content") or ""
            if choice.get("token_ids"):
                arrivals.append((came, choice["token_ids"]))
    if len(arrivals) < 2:
        raise BenchError(f"an answer is too short to time: {text!r}")
    (first, first_tokens), (last, _) = arrivals[0], arrivals[-1]
    tokens = [token for _, each in arrivals for token in each]
    return Answer(text, tokens, last - sent, len(tokens) - len(first_tokens), last - first)


def steps_so_far(port: int) -> int:
    with DIRECT.open(f"http://127.0.0.1:{port}/metrics", timeout=60) as reply:
        counts = re.findall(r"^troupe_adapter_steps_total\{.*\} (\S+)$", reply.read().decode(), re.MULTILINE)
    return round(sum(map(float, counts)))


def take_turn(port: int, case: Case) -> Turn:
    # A new salt hides the cached prompts and the remembered answers of all earlier turns.
    salt = uuid.uuid4().hex
    requests = [request.with_fields(cache_salt=salt) for request in case.requests]
    before = steps_so_far(port)
    with ThreadPoolExecutor(len(requests) if case.at_once else 1) as pool:
        answers = list(pool.map(lambda request: ask(port, request), requests))
    return Turn(answers, steps_so_far(port) - before)
