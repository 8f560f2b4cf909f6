"""Defaults from generation_config.json, and requests that rule tokens out."""

import json
import os
import shutil
import signal

import pytest
from harness import MODELS, head, wait_for, worker
from http_tools import ENDLESS, copy_adapter, events, post

CHAT = {"messages": [{"role": "user", "content": "Hello"}], "return_token_ids": True}
GREEDY = {"do_sample": True, "top_k": 1, "max_new_tokens": 5}
SENTENCEPIECE = {
    "added_tokens": [],
    "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always"},
    "decoder": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always"},
    "model": {"type": "BPE", "unk_token": "?", "vocab": {"?": 0, "▁": 1, "I": 2, "▁I": 3}, "merges": ["▁ I"]},
}


@pytest.fixture(scope="module")
def cluster(start_module_cluster, tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    model = shutil.copytree(MODELS / "llama", folder / "model")
    (model / "generation_config.json").write_text(json.dumps({"max_new_tokens": 3}))
    files = {
        "greedy": ("generation_config.json", GREEDY),
        "unsampled": ("generation_config.json", {"do_sample": False, "temperature": 2, "top_k": -1}),
        "pieces": ("tokenizer.json", SENTENCEPIECE),
    }
    for name, (file, content) in files.items():
        (copy_adapter("r5", folder / name) / file).write_text(json.dumps(content))
    return start_module_cluster(model=model, adapters={name: folder / name for name in files})


def ask(cluster, route, body, **fields):
    reply = post(cluster, f"/v1/{route}", body | fields)
    assert reply.ok, reply.text
    return reply.json()["choices"][0]


def complete(cluster, **fields):
    return ask(
        cluster, "completions", {"prompt": "The", "return_token_ids": True, "ignore_eos": True}, **fields
    )


def test_an_adapters_file_gives_what_a_request_leaves_out(cluster):
    def answers(**fields):
        return {
            tuple(ask(cluster, "chat/completions", CHAT, seed=seed, **fields)["token_ids"])
            for seed in range(5)
        }

    assert [len(tokens) for tokens in answers(model="greedy")] == [5]
    assert [len(tokens) for tokens in answers(model="greedy", max_tokens=7)] == [7]
    assert len(answers(model="greedy", top_k=-1)) > 1
    assert len(answers(model="unsampled", max_tokens=5)) == 1
    lorax = {"inputs": "The", "parameters": {"adapter_id": "greedy", "details": True}}
    assert post(cluster, "/generate", lorax).json()["details"]["generated_tokens"] == 5


def test_the_bases_file_applies_only_if_asked_for(cluster):
    def lengths():
        return [len(complete(cluster, model=model)["token_ids"]) for model in ("base", "unsampled", "greedy")]

    assert lengths() == [16, 16, 5]
    wait_for(lambda: "`generation_config: auto` makes it the default" in cluster.log)
    for mode, expected in [("auto", [3, 3, 5]), ("ignore", [16, 16, 16]), ("adapters", [16, 16, 5])]:
        cluster.edit(generation_config=mode).up()
        assert lengths() == expected


def test_min_tokens_holds_off_stop_tokens_and_stop_strings(cluster):
    only_a = post(cluster, "/tokenize", {"prompt": "a", "add_special_tokens": False}).json()["tokens"]
    assert complete(cluster, allowed_token_ids=only_a, stop="a", min_tokens=4)["text"] == "aaaa"
    eager = {"stop_token_ids": [7], "logit_bias": {"7": 100}}
    assert complete(cluster, **eager)["token_ids"] == [7]
    assert complete(cluster, **eager, min_tokens=4)["token_ids"].index(7) == 4


def test_a_bad_word_is_not_spelled(cluster):
    letters = post(cluster, "/tokenize", {"prompt": "qz", "add_special_tokens": False}).json()["tokens"]
    fields = {"allowed_token_ids": letters, "temperature": 100, "max_tokens": 200, "seed": 1}
    assert "zz" in complete(cluster, **fields)["text"]
    text = complete(cluster, **fields, bad_words=["zz"])["text"]
    assert "zq" in text and "zz" not in text
    fields = {"model": "pieces", "allowed_token_ids": [1, 2, 3], "temperature": 100}
    assert set(complete(cluster, **fields, bad_words=["I"])["token_ids"]) == {1}


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("min_tokens", 17),
        ("allowed_token_ids", []),
        ("allowed_token_ids", [10**6]),
        ("bad_words", [" "]),
        ("bad_words", ["a"] * 1025),
    ],
)
def test_a_rule_that_cannot_hold_is_refused_by_name(cluster, field, value):
    reply = post(cluster, "/v1/completions", {"prompt": "The", field: value})
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, field)


def test_a_chats_answer_has_no_space_from_its_tokenizer_in_front(cluster):
    fields = {"model": "pieces", "allowed_token_ids": [3], "max_tokens": 2}
    assert ask(cluster, "chat/completions", CHAT, **fields)["message"]["content"] == "I I"
    assert complete(cluster, prompt="I", **fields)["text"] == " I I"


@pytest.mark.parametrize(
    "fields", [{"max_tokens": 10**5}, {"prompt": [5] * 3000}, {"prompt": "q z " * 10**4}]
)
def test_a_request_beyond_the_context_is_refused_in_words_that_litellm_knows(cluster, fields):
    assert (
        "model's maximum context limit" in post(cluster, "/v1/completions", {"prompt": "The"} | fields).text
    )


def test_a_resumed_request_keeps_its_rules(start_cluster):
    cluster = start_cluster(nodes=[head(), worker("a"), worker("b")])
    pids = {name: node["pid"] for name, node in cluster.nodes().items()}
    body = ENDLESS | {"n": 16, "max_tokens": 1000, "allowed_token_ids": [40, 41], "return_token_ids": True}
    with post(cluster, "/v1/completions", body, stream=True) as reply:
        lines = reply.iter_lines()
        text = next(lines).decode()
        os.kill(pids["a"], signal.SIGKILL)
        text = "\n".join([text, *(line.decode() for line in lines)])
    tokens = [token for event in events(text) for token in event["choices"][0]["token_ids"]]
    assert len(tokens) == 16_000 and set(tokens) <= {40, 41}
    assert "resumes after" in cluster.log
