"""Speculation changes the number of steps and nothing else. Nothing here is timed."""

import json
import os
import signal
import uuid

import pytest
from harness import DEVICE, MODELS, adapters, head, worker
from http_tools import case, events, get, metric, post

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="a GPU's bits depend on the batch")

TENANTS = {"ops": {"key": "ops", "admin": True}, "acme": {"key": "acme"}, "other": {"key": "other"}}
SETTINGS = {"tenants": TENANTS, "adapters": adapters("r5", "r16")}
LENGTH = 64
# A random model's text seldom encodes to the tokens that it came from, but whole words do.
VOCABULARY = json.loads((MODELS / "llama/tokenizer.json").read_text())["model"]["vocab"]
WORDS = [token for piece, token in VOCABULARY.items() if piece.startswith("Ġ") and len(piece) > 3]
GREEDY = {"model": "r5", "max_tokens": LENGTH, "temperature": 0, "allowed_token_ids": WORDS}
# So hot that an answer doesn't repeat itself, and offers no drafts of its own.
SAMPLED = GREEDY | {"temperature": 5, "seed": 7}
PROMPT = case("r5")["text"]
CHAT = [{"role": "user", "content": "The troupe"}]
SCHEMA = {
    "type": "object",
    "properties": {name: {"enum": ["the old market hall", "the river"]} for name in ("stage", "morning")},
    "required": ["stage", "morning"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def auto(start_module_cluster):
    return start_module_cluster(**SETTINGS)


@pytest.fixture(scope="module")
def off(start_module_cluster):
    return start_module_cluster(**SETTINGS, speculation="off")


def predicting(content):
    return {"prediction": {"type": "content", "content": content}}


def send(cluster, fields, key="acme", **options):
    """A new salt, unless the fields have one, hides all earlier answers."""
    chat = "messages" in fields
    scores = {"logprobs": True, "top_logprobs": 2} if chat else {"prompt": PROMPT, "logprobs": 2}
    body = scores | {"return_token_ids": True, "cache_salt": uuid.uuid4().hex} | fields
    return post(cluster, "/v1/chat/completions" if chat else "/v1/completions", body, key=key, **options)


def counted(cluster, name):
    return metric(cluster, f"troupe_adapter_{name}_total")


class Reply:
    """A whole reply or a stream, in one form. `tokens` and `text` are those of the first choice."""

    def __init__(self, cluster, fields, key="acme"):
        before = counted(cluster, "steps")
        streaming = {"stream_options": {"include_usage": True}} if fields.get("stream") else {}
        reply = send(cluster, fields | streaming, key)
        assert reply.ok, reply.text
        self.steps = counted(cluster, "steps") - before
        parts = events(reply.text) if streaming else [reply.json()]
        self.usage = parts[-1]["usage"]
        self.choices = {}
        for choice in (choice for part in parts for choice in part["choices"]):
            self._add(choice)
        self.tokens, self.text = self.choices[0]["tokens"], self.choices[0]["text"]

    def _add(self, choice):
        whole = self.choices.setdefault(choice["index"], {"text": "", "tokens": []})
        whole["text"] += (
            choice.get("text") or choice.get("message", choice.get("delta", {})).get("content") or ""
        )
        whole["tokens"] += choice.get("token_ids", [])
        whole["finish_reason"] = choice["finish_reason"]
        for name, values in (choice["logprobs"] or {}).items():
            whole.setdefault(f"logprobs.{name}", []).extend(values or [])

    @property
    def predicted(self):
        details = self.usage["completion_tokens_details"]
        return details["accepted_prediction_tokens"], details["rejected_prediction_tokens"]


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize(
    "fields",
    [
        GREEDY,
        SAMPLED,
        SAMPLED | {"temperature": 1, "top_p": 0.9, "repetition_penalty": 1.3, "frequency_penalty": 0.5},
        SAMPLED | {"n": 2},
        SAMPLED | {"messages": CHAT},
    ],
    ids=["greedy", "sampled", "penalties", "n", "chat"],
)
def test_answers_and_their_logprobs_are_the_same(auto, off, fields, stream):
    fields = fields | {"stream": stream}
    plain = Reply(off, fields)
    assert Reply(auto, fields).choices == plain.choices
    drafted = Reply(auto, fields | predicting(plain.text))
    assert drafted.choices == plain.choices
    assert drafted.steps < plain.steps - LENGTH / 2


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
def test_a_stop_string_ends_an_answer_inside_a_draft(auto, off, stream):
    text = Reply(off, SAMPLED).text
    steps = []
    for first in range(20, 24):
        fields = SAMPLED | {"stop": " ".join(text.split()[first : first + 3]), "stream": stream}
        plain, drafted = Reply(off, fields), Reply(auto, fields | predicting(text))
        assert drafted.choices == plain.choices
        assert drafted.usage["completion_tokens"] == plain.usage["completion_tokens"] == first + 3
        assert drafted.predicted[0] <= first + 3
        steps.append(drafted.steps)
    assert len(set(steps)) < len(steps), "no step held two of the stops"


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize(
    "constraint",
    [{"json": SCHEMA}, {"regex": r"([0-9] came into the town at night and set the stage ){4}"}],
    ids=["schema", "regex"],
)
def test_constrained_answers_are_the_same(auto, off, constraint, temperature):
    fields = {"model": "r5", "max_tokens": 200, "temperature": temperature, "seed": 3}
    fields |= {"structured_outputs": constraint}
    plain = Reply(off, fields)
    assert Reply(auto, fields | predicting(plain.text)).choices == plain.choices
    # The second time, its own tokens are the draft.
    first, second = (
        Reply(auto, fields | {"cache_salt": f"{constraint}"[:99] + f"{temperature}"}) for _ in "12"
    )
    assert first.choices == second.choices == plain.choices
    assert second.steps < plain.steps


@pytest.mark.parametrize(
    "form", [{}, {"stream": True}, {"messages": CHAT}], ids=["whole", "streamed", "chat"]
)
def test_usage_counts_a_predictions_tokens(auto, form):
    fields = SAMPLED | form
    unaided = Reply(auto, fields)
    assert "completion_tokens_details" not in unaided.usage

    right = Reply(auto, fields | predicting(unaided.text))
    assert LENGTH - 4 <= right.predicted[0] <= LENGTH
    assert right.predicted[1] == 0

    # The parts are joined before they are encoded, so a cut within a word costs nothing.
    cut = unaided.text.index(" ", 50) + 2
    parts = [{"type": "text", "text": text} for text in (unaided.text[:cut], unaided.text[cut:])]
    assert Reply(auto, fields | predicting(parts)).predicted == right.predicted

    words = unaided.text.split(" ")
    edited = Reply(auto, fields | predicting(" ".join([*words[:25], "1 2 3", *words[27:]])))
    assert 45 <= edited.predicted[0] < right.predicted[0], "it finds its place again"
    assert edited.predicted[1] > 0

    wrong = Reply(auto, fields | predicting("0123456789" * 10))
    assert wrong.predicted[0] == 0
    for reply in (right, edited, wrong):
        assert (reply.tokens, reply.usage["completion_tokens"]) == (unaided.tokens, LENGTH)


@pytest.mark.parametrize(
    "prediction, named",
    [
        ("text", "prediction"),
        ({"type": "file", "content": "a"}, "prediction.type"),
        ({"type": "content"}, "prediction.content"),
        ({"type": "content", "content": 5}, "prediction.content"),
        ({"type": "content", "content": [{"type": "image_url"}]}, "prediction.content[0].type"),
        ({"type": "content", "content": [{"type": "text"}]}, "prediction.content[0].text"),
        ({"type": "content", "content": "a", "weight": 2}, "prediction.weight"),
        ({"type": "content", "content": "a" * ((1 << 20) + 1)}, "prediction"),
    ],
    ids=["string", "type", "no content", "number", "image", "no text", "unknown", "long"],
)
def test_a_bad_prediction_is_refused_by_name(auto, prediction, named):
    for form in ({}, {"messages": CHAT}):
        reply = send(auto, GREEDY | form | {"prediction": prediction})
        assert reply.status_code == 400
        assert named in reply.json()["error"]["message"]


@pytest.mark.parametrize("salt", [None, "shared"])
def test_an_answer_is_a_draft_only_for_its_own_tenant_and_salt(auto, salt):
    fields = SAMPLED | {"seed": 11, "cache_salt": salt}
    first = Reply(auto, fields)
    assert Reply(auto, fields).steps < first.steps / 2
    for stranger in (Reply(auto, fields, key="other"), Reply(auto, fields | {"cache_salt": f"not {salt}"})):
        assert (stranger.tokens, stranger.steps) == (first.tokens, first.steps)


def test_off_gives_one_token_a_step(auto, off):
    fields = SAMPLED | {"model": "r16", "cache_salt": "again"}
    text = Reply(off, fields).text
    again = Reply(off, fields | predicting(text))
    assert (again.steps, again.predicted) == (LENGTH, (0, 0))
    drafted = Reply(auto, fields | predicting(text))
    for cluster, answers, rate in ((off, 2, 1), (auto, 1, LENGTH / drafted.steps)):
        assert metric(cluster, "troupe_adapter_step_tokens_total", adapter="r16") == answers * LENGTH
        rows = {row["name"]: row for row in get(cluster, "/v1/traffic", key="ops").json()["adapters"]}
        assert rows["r16"]["tokens_per_step"] == pytest.approx(rate)


def test_each_dialect_streams_steps_of_several_tokens(auto, off):
    greedy = {"temperature": 0, "ignore_eos": True}
    chat = greedy | {"model": "r5", "stream": True}
    lorax = {"adapter_id": "r5", "max_new_tokens": LENGTH, "ignore_eos_token": True, "details": True}
    triton = greedy | {"lora_name": "r5", "max_tokens": LENGTH, "stream": True}
    dialects = {
        "/generate_stream": (
            {"inputs": PROMPT, "parameters": lorax},
            lambda stream: stream,  # It has an event for each token, however they came.
        ),
        "/v2/models/base/generate_stream": (
            {"text_input": PROMPT, "parameters": triton},
            lambda stream: "".join(event["text_output"] for event in stream),
        ),
        "/v1/messages": (
            chat | {"messages": CHAT, "max_tokens": LENGTH},
            lambda stream: (
                "".join(event.get("delta", {}).get("text", "") for event in stream),
                stream[-2]["usage"]["output_tokens"],
            ),
        ),
        "/v1/responses": (
            chat | {"input": "The town", "max_output_tokens": LENGTH},
            lambda stream: (
                "".join(event.get("delta", "") for event in stream),
                stream[-1]["response"]["output"][0]["content"][0]["text"],
                stream[-1]["response"]["usage"]["output_tokens"],
            ),
        ),
    }
    for path, (body, read) in dialects.items():
        expected = read(events(post(off, path, body, key="ops").text))
        assert expected, path
        post(auto, path, body, key="ops")  # Its answer is the next one's draft.
        steps, tokens = counted(auto, "steps"), counted(auto, "step_tokens")
        assert read(events(post(auto, path, body, key="ops").text)) == expected, path
        assert counted(auto, "step_tokens") - tokens == LENGTH, path
        assert counted(auto, "steps") - steps < LENGTH / 2, path


def test_a_predicted_stream_survives_its_workers_death(start_cluster, off):
    cluster = start_cluster(**SETTINGS, nodes=[head(), worker("a"), worker("b")])
    fields = SAMPLED | {"max_tokens": 1900, "temperature": 100}
    plain = Reply(off, fields)
    # The stream goes to the worker that already has its adapter.
    Reply(cluster, SAMPLED)
    nodes = cluster.nodes()
    victim = next(nodes[name]["pid"] for name in "ab" if nodes[name]["workers"][0]["generated_tokens"])

    fields |= predicting(plain.text) | {"stream": True, "stream_options": {"include_usage": True}}
    lines = filter(None, send(cluster, fields, stream=True).iter_lines())
    received = [next(lines) for _ in range(3)]
    os.kill(victim, signal.SIGKILL)
    *chunks, last = events(b"\n".join([*received, *lines]).decode())
    assert "resumes after" in cluster.log
    assert [token for chunk in chunks for token in chunk["choices"][0]["token_ids"]] == plain.tokens
    assert 1800 < last["usage"]["completion_tokens_details"]["accepted_prediction_tokens"] <= 1900


def test_two_shards(start_cluster):
    # Shards sum in another order than one worker does, so only shards can say what is the same.
    off, auto = (
        start_cluster(**SETTINGS, tensor_parallel=2, nodes=[worker("a"), worker("b")], speculation=mode)
        for mode in ("off", "auto")
    )
    plain = Reply(off, SAMPLED)
    words = plain.text.split(" ")
    drafted = Reply(auto, SAMPLED | predicting(" ".join(words[:25] + words[28:])))
    assert drafted.choices == plain.choices
    assert drafted.steps < LENGTH / 2
    assert drafted.predicted[1] > 0
