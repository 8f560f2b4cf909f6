"""Long sampled streams, and a check that they came through whole."""

import json
import random
from collections import Counter

import pytest
from harness import answers, complete, open_url

PROMPT = answers()["base"]["cases"][0]["prompt"]


def stream(url, model, length, **fields):
    """Yields (choice, token id, log-probability)."""
    body = {"model": model, "prompt": PROMPT, "max_tokens": length, "ignore_eos": True, "logprobs": 0}
    with open_url(
        f"{url}/v1/completions", body | {"stream": True, "return_token_ids": True} | fields
    ) as reply:
        assert reply.status == 200, reply.read()
        for line in reply:
            if not line.startswith(b"data: {"):
                continue
            event = json.loads(line.removeprefix(b"data: "))
            assert "error" not in event, event
            for choice in event["choices"]:
                scores = (choice["logprobs"] or {}).get("token_logprobs", [])
                for token, score in zip(choice.get("token_ids", []), scores, strict=True):
                    yield choice["index"], token, score


def check_unbroken(url, model, length, received):
    """A lost or repeated token would change the log-probabilities of those after it."""
    assert len(received) == length
    _, tokens, scores = zip(*received, strict=True)
    again = complete(url, model, [*PROMPT, *tokens], max_tokens=0, echo=True, logprobs=0)
    rescored = again["logprobs"]["token_logprobs"][len(PROMPT) :]
    assert rescored == pytest.approx(scores, abs=answers()[model]["tolerance"])


def ready(cluster, name):
    return cluster.nodes().get(name, {}).get("state") == "ready"


def interrupt_streams(url, fault, count=32, length=600):
    """Calls `fault` early in `count` streams, enough to need every worker, and checks each to its end."""
    list(stream(url, "r5", 1, n=count))  # so that no worker waits for the adapter
    tokens = stream(url, "r5", length, n=count, seed=1)
    received = [next(tokens) for _ in range(4 * count)]
    fault()
    received += tokens
    assert Counter(each[0] for each in received) == dict.fromkeys(range(count), length)
    for choice in random.Random(0).sample(range(count), 8):
        check_unbroken(url, "r5", length, [each for each in received if each[0] == choice])
