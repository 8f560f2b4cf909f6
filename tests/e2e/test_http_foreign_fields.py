"""Fields, routes and headers that clients of the other servers rely on."""

import json
import re

import pytest
from harness import MODELS, adapters, answers, complete, open_url, run

MESSAGES = [{"role": "user", "content": "Hello"}]

# What each server's request classes give a client that sends every field at its default.
VLLM = """{"use_beam_search": false, "length_penalty": 1.0, "stop_token_ids": [], "min_tokens": 0,
    "spaces_between_special_tokens": true, "bad_words": [], "priority": 0, "routed_experts_prompt_start": 0,
    "return_token_offsets": false, "mm_payload": "tensors", "include_reasoning": true, "session_id": "s",
    "echo": false}"""
LMDEPLOY = """{"session_id": -1, "do_preprocess": true, "repetition_ngram_size": 0, "return_logprob": false,
    "repetition_ngram_threshold": 0, "return_routed_experts": false}"""
LORAX = '{"adapter_source": "hub", "ignore_eos_token": false, "api_token": null}'
HINTS = '{"prompt_cache_retention": "24h", "prompt_cache_key": "k", "stream_interval": 4}'


@pytest.fixture(scope="module")
def cluster(start_module_cluster):
    return start_module_cluster(adapters=adapters("r5"), max_context=128)


def chat(cluster, **fields):
    body = {"model": "r5", "messages": MESSAGES, "max_tokens": 4, "temperature": 0, "return_token_ids": True}
    with open_url(f"{cluster.url}/v1/chat/completions", body | fields) as reply:
        return json.load(reply)


@pytest.mark.parametrize("fields", [VLLM, LMDEPLOY, LORAX, HINTS], ids=["vllm", "lmdeploy", "lorax", "hints"])
def test_fields_that_ask_for_nothing_change_nothing(cluster, fields):
    assert chat(cluster, **json.loads(fields))["choices"] == chat(cluster)["choices"]
    assert complete(cluster.url, "r5", "Hello", **json.loads(fields)) == complete(cluster.url, "r5", "Hello")


def test_a_text_part_may_have_a_hint(cluster):
    part = {"type": "text", "text": "Hello", "cache_control": {"type": "ephemeral"}}
    assert (
        chat(cluster, messages=[{"role": "user", "content": [part]}])["choices"] == chat(cluster)["choices"]
    )


@pytest.mark.parametrize(
    ("name", "value", "advice"),
    [
        ("session_id", 7, "whole conversation"),
        ("use_beam_search", True, "with n"),
        ("truncation_side", "right", "cut it yourself"),
        ("chat_template", "{{ 1 }}", "--chat-template"),
        ("api_token", "hf_x", "HF_TOKEN"),
        ("thinking_token_budget", 5, "--reasoning-parser"),
        ("adapter_source", "pbase", "hub or local or s3"),
    ],
)
def test_a_refusal_says_what_to_do(cluster, name, value, advice):
    error = chat(cluster, **{name: value})["error"]
    assert error["param"] == name and advice in error["message"]
    if name not in ["thinking_token_budget", "adapter_source"]:
        assert error["message"].removeprefix(name) in " ".join(run("serve", "--help").stdout.split())


def test_other_names_for_our_fields(cluster):
    eos = json.load(open_url(f"{cluster.url}/tokenize", {"prompt": "Hello"}))["tokens"][-1]
    stopping = {"logit_bias": {str(eos): 100}, "stop_token_ids": [eos]}
    assert chat(cluster, **stopping)["usage"]["completion_tokens"] == 1
    assert chat(cluster, min_new_tokens=2, **stopping)["usage"]["completion_tokens"] == 3
    assert (
        len(complete(cluster.url, "r5", "Hello", max_completion_tokens=2, ignore_eos=True)["token_ids"]) == 2
    )


def test_loraxs_name_for_ignore_eos(cluster):
    eos = json.loads((MODELS / "llama/config.json").read_text())["eos_token_id"]
    ending = {"logit_bias": {str(eos): 100}}
    assert chat(cluster, **ending)["usage"]["completion_tokens"] == 1
    assert chat(cluster, ignore_eos_token=True, **ending)["usage"]["completion_tokens"] == 4


def test_a_prompt_is_cut_to_what_fits_beside_the_answer(cluster):
    prompt = list(range(10, 210))
    choice = complete(cluster.url, "r5", prompt, max_tokens=8, truncate_prompt_tokens=-1)
    assert choice["prompt_token_ids"] == prompt[-120:]
    short = answers()["r5"]["cases"][0]["prompt"]
    assert complete(cluster.url, "r5", short, truncate_prompt_tokens=-1)["prompt_token_ids"] == short


def test_loraxs_probes_and_headers(cluster):
    assert [open_url(f"{cluster.url}/{route}").status for route in ["ping", "startup"]] == [200, 200]
    body = {"inputs": "Hello", "parameters": {"max_new_tokens": 3, "details": True}}
    with open_url(f"{cluster.url}/generate", body) as reply:
        details = json.load(reply)["details"]
        assert int(reply.headers["x-prompt-tokens"]) == details["prompt_tokens"]
        assert int(reply.headers["x-generated-tokens"]) == details["generated_tokens"]


def test_loraxs_tokenize_gives_the_offsets_of_the_tokenizers_library(cluster):
    text = "Hello, wörld 😀!"
    tokens = json.load(open_url(f"{cluster.url}/tokenize", {"inputs": text}))
    assert [token["id"] for token in tokens] == json.load(
        open_url(f"{cluster.url}/tokenize", {"prompt": text})
    )["tokens"]
    assert [(token["start"], token["stop"]) for token in tokens] == [
        (0, 1),
        (1, 2),
        (2, 4),
        (4, 5),
        (5, 6),
        (6, 8),
        (8, 9),
        (8, 9),
        (9, 10),
        (10, 12),
        (12, 13),
        (13, 14),
        (13, 14),
        (13, 14),
        (13, 14),
        (14, 15),
    ]


def test_the_gateway_reads_the_size_of_the_cache(cluster):
    metrics = open_url(f"{cluster.url}/metrics").read().decode()
    (labels,) = re.findall(
        r'^vllm:cache_config_info\{block_size="16",num_gpu_blocks="(\d+)"\} 1$', metrics, re.M
    )
    (worker,) = cluster.workers()
    assert int(labels) == worker["pool"]["total_bytes"] // worker["pool"]["page_bytes"]
