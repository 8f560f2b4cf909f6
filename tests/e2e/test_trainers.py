"""What trainers call: scores of every kind, steering across fronts, and pushes."""

import contextlib
import json
import os
import signal
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from harness import ROOT, adapters, answers, complete, head, wait_for, worker
from http_tools import case, copy_adapter, events, get, post, wait_until_idle

DATA = ROOT / "tests/data/trainers"
PROCESSED = json.loads((DATA / "outputs/llama.json").read_text())["processed"]
TOLERANCE = answers()["r16"]["tolerance"]
PROMPT = case("r16")["prompt"]
A, B = "key-of-tenant-a", "key-of-tenant-b"
NODES = [head(), worker("a"), worker("b", http="127.0.0.1:0")]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("checkpoints")


@pytest.fixture(scope="module")
def cluster(start_module_cluster, folder):
    return start_module_cluster(
        nodes=NODES, adapters=adapters("r16"), adapter_dirs=[folder], logprobs_mode="processed"
    )


@pytest.fixture(scope="module")
def shared(start_module_cluster):
    """Two tenants, and two fronts: `other` is the second."""
    tenants = {"a": {"key": A}, "b": {"key": B}}
    cluster = start_module_cluster(nodes=NODES, adapters=adapters("r16"), tenants=tenants, speculation="off")
    cluster.other = SimpleNamespace(url=cluster.urls[1])
    return cluster


@pytest.fixture
def pool(shared):
    with ThreadPoolExecutor(4) as threads:
        yield threads
        post(shared, "/resume", None, key=A)


def ok(reply):
    assert reply.status_code == 200, reply.text
    return reply.json()


def completion(front, key=None, **fields):
    body = {"model": "r16", "prompt": PROMPT, "max_tokens": 4, "return_token_ids": True, "ignore_eos": True}
    return ok(post(front, "/v1/completions", body | fields, key=key))


def generate(cluster, prompt, **sampling):
    return post(
        cluster, "/inference/v1/generate", {"model": "r16", "token_ids": prompt, "sampling_params": sampling}
    )


def open_requests(cluster):
    return sum(node["open_requests"] for node in cluster.nodes().values())


def test_the_calls_of_trl_and_axolotl_are_answered(cluster, folder):
    for call in json.loads((DATA / "calls.json").read_text()):
        body = call["body"]
        if body and "lora_path" in body:
            body["lora_path"] = str(copy_adapter("r16", body["lora_path"].replace("FOLDER", str(folder))))
        reply = (
            post(cluster, call["target"], body) if call["method"] == "POST" else get(cluster, call["target"])
        )
        assert reply.status_code == call["status"], (call, reply.text)
        if call["target"] == "/v1/completions":
            choice = reply.json()["choices"][0]
            assert len(choice["token_ids"]) == len(choice["logprobs"]["token_logprobs"]) > 0
            assert all(key.startswith("token_id:") for key in choice["logprobs"]["top_logprobs"][0])
        if call["target"] == "/inference/v1/generate":
            choice = reply.json()["choices"][0]
            assert [each["token_id"] for each in choice["logprobs"]["content"]] == choice["token_ids"]
            assert {len(mask) for mask in choice["sampling_mask"]} == {body["sampling_params"]["top_k"]}
    for name in ("policy-v2", "axolotl-lora"):
        assert (
            completion(cluster, model=name, temperature=0)["choices"][0]["token_ids"]
            == case("r16")["tokens"][:4]
        )
    assert get(cluster, "/v1/models/policy-v1").status_code == 404


def test_server_info_says_how_logprobs_are_meant(cluster, shared):
    for front, mode in ((cluster, "processed_logprobs"), (shared, "raw_logprobs")):
        config = ok(get(front, "/server_info?config_format=json", key=A))["vllm_config"]
        assert config["model_config"]["logprobs_mode"] == mode
        assert config["model_config"]["return_sampling_mask"] == (front is cluster)
        assert config["model_config"]["max_model_len"] == 2048
        assert config["parallel_config"]["data_parallel_size"] == 1
        assert json.loads(ok(get(front, "/server_info", key=A))["vllm_config"]) == config


@pytest.mark.parametrize("expected", PROCESSED, ids=lambda each: json.dumps(each["sampling"]))
def test_processed_logprobs_are_those_of_transformers(cluster, expected):
    right = dict(zip(expected["tokens"], expected["logprobs"], strict=True))
    reply = generate(cluster, expected["prompt"], max_tokens=1, logprobs=100, **expected["sampling"])
    choice = ok(reply)["choices"][0]
    (drawn,) = choice["logprobs"]["content"]
    assert drawn["token_id"] in right and len(drawn["top_logprobs"]) >= 100
    for each in drawn["top_logprobs"]:
        assert each["logprob"] == pytest.approx(right.get(each["token_id"], -9999), abs=expected["tolerance"])
    has_mask = "top_k" in expected["sampling"]
    assert choice["sampling_mask"] == ([expected["tokens"]] if has_mask else None)
    assert ("X-Troupe-Warning" in reply.headers) == (len(right) < 100 and not has_mask)


def test_a_stream_of_token_ids_is_the_whole_answer(cluster):
    sampling = {"max_tokens": 12, "seed": 3, "n": 2, "top_k": 5, "logprobs": 0, "ignore_eos": True}
    whole = ok(generate(cluster, PROMPT, **sampling))
    body = {"model": "r16", "token_ids": PROMPT, "sampling_params": sampling, "stream": True}
    pieces = [event["choices"][0] for event in events(post(cluster, "/inference/v1/generate", body).text)]
    for choice in whole["choices"]:
        own = [piece for piece in pieces if piece["index"] == choice["index"]]
        assert [token for piece in own for token in piece["token_ids"]] == choice["token_ids"]
        assert own[-1]["finish_reason"] == choice["finish_reason"] == "length"
    assert whole["usage"]["completion_tokens"] == 24
    assert "sampling_params.extra_args" in generate(cluster, PROMPT, extra_args={"a": 1}).text


def test_no_file_chooses_the_filters_of_the_token_route(cluster, folder):
    adapter = copy_adapter("r16", folder / "narrow")
    (adapter / "generation_config.json").write_text('{"do_sample": true, "top_k": 2, "temperature": 0.3}')
    cluster.run("adapter add", "narrow", adapter)

    def first_token(model):
        sampling = {"max_tokens": 1, "seed": 1, "logprobs": 5}
        body = {"model": model, "token_ids": PROMPT, "sampling_params": sampling}
        (drawn,) = ok(post(cluster, "/inference/v1/generate", body))["choices"][0]["logprobs"]["content"]
        return {each["token_id"]: each["logprob"] for each in drawn["top_logprobs"]}

    assert first_token("narrow") == pytest.approx(first_token("r16"), abs=TOLERANCE)


def test_prompt_logprobs_are_the_models_own_on_every_route(cluster):
    reply = completion(cluster, prompt_logprobs=100, logprobs=True, temperature=0.5, n=3)
    by_ids = ok(generate(cluster, PROMPT, prompt_logprobs=0, max_tokens=0))["prompt_logprobs"]
    for scores in [by_ids, *(choice["prompt_logprobs"] for choice in reply["choices"])]:
        assert scores[0] is None
        own = [each[str(token)]["logprob"] for each, token in zip(scores[1:], PROMPT[1:], strict=True)]
        assert own == pytest.approx(case("r16")["prompt_logprobs"], abs=TOLERANCE)
    choice = reply["choices"][2]
    for each, token in zip(choice["prompt_logprobs"][1:], PROMPT[1:], strict=True):
        likelier = sum(other["logprob"] > each[str(token)]["logprob"] for other in each.values())
        assert min(each[str(token)]["rank"] - 1, 100) == likelier and len(each) in (100, 101)
    assert len(choice["logprobs"]["tokens"]) == 4 and all(
        len(top) <= 2 for top in choice["logprobs"]["top_logprobs"]
    )
    for refused in ({"prompt_logprobs": 101}, {"prompt_logprobs": 1, "stream": True}):
        assert (
            post(cluster, "/v1/completions", {"prompt": "a"} | refused).json()["error"]["param"]
            == "prompt_logprobs"
        )


@pytest.mark.parametrize("extra", [{}, {"prompt_logprobs": 0}])
def test_the_answers_of_a_prompt_share_one_prefill(cluster, extra):
    def computed():
        return sum(each["prompt_tokens"] - each["cached_prompt_tokens"] for each in cluster.workers())

    before = computed()
    prompt = [5 + index % 300 for index in range(1000)]
    together = completion(cluster, prompt=prompt, n=8, seed=5, cache_salt=f"n{extra}", **extra)["choices"]
    wait_until_idle(cluster)
    assert 1000 <= computed() - before <= 1000 + 7 * 16
    assert (
        completion(cluster, prompt=prompt, seed=12)["choices"][0]["token_ids"][0]
        == together[7]["token_ids"][0]
    )


def test_a_replaced_adapter_goes_to_the_nodes_that_held_it(cluster, folder):
    def fetches():
        caches = {name: node["host_cache"] for name, node in cluster.nodes().items() if node["workers"]}
        return Counter({name: each["store_fetches"] + each["peer_fetches"] for name, each in caches.items()})

    before = fetches()
    cluster.run("adapter add", "moving", copy_adapter("r1", folder / "old"))
    complete(cluster.url, "moving", PROMPT)
    (holder,) = fetches() - before
    cluster.run("adapter add", "moving", copy_adapter("r5", folder / "new"), "--replace")
    wait_for(lambda: fetches() - before == {holder: 2}, "the new version to arrive unasked")
    choice = completion(cluster, model="moving", prompt=case("r5")["prompt"], temperature=0)["choices"][0]
    assert choice["token_ids"] == case("r5")["tokens"][:4]
    assert fetches() - before == {holder: 2}


def test_a_pause_holds_one_tenant_on_every_front(shared, pool):
    assert ok(post(shared, "/pause?mode=wait", None, key=A)) == {"status": "paused"}
    assert ok(get(shared.other, "/is_paused", key=A)) == {"is_paused": True}
    assert ok(get(shared.other, "/is_paused", key=B)) == {"is_paused": False}
    held = [pool.submit(completion, front, A) for front in (shared, shared.other)]
    wait_for(lambda: open_requests(shared) == 2)
    ok(post(shared, "/resume", None, key=B))
    assert ok(post(shared, "/abort_requests", {}, key=B))["aborted"] == 0
    completion(shared.other, B)
    assert not any(each.done() for each in held)
    assert ok(post(shared.other, "/resume", None, key=A)) == {"status": "resumed"}
    assert [each.result()["choices"][0]["finish_reason"] for each in held] == ["length"] * 2


class Long:
    """A stream of tenant A that has begun. It is far too long to end before a call that follows at once."""

    LENGTH = 1900

    def __init__(self, front, n=128):
        body = {"model": "r16", "prompt": PROMPT, "max_tokens": self.LENGTH, "ignore_eos": True, "n": n}
        body |= {"stream": True, "return_token_ids": True, "logprobs": 0}
        reply = post(front, "/v1/completions", body, key=A, stream=True)
        self.events = (json.loads(line[6:]) for line in reply.iter_lines() if line.startswith(b"data: {"))
        self.first = next(self.events)

    def read(self):
        """The finish reasons, and the first answer's tokens and log-probabilities."""
        choices = [event["choices"][0] for event in [self.first, *self.events]]
        own = [choice for choice in choices if choice["index"] == 0]
        return (
            {choice["finish_reason"] for choice in choices} - {None},
            [token for choice in own for token in choice["token_ids"]],
            [score for choice in own for score in choice["logprobs"]["token_logprobs"]],
        )


def test_kept_requests_hold_nothing_and_go_on_unbroken(shared, pool):
    reading = pool.submit(Long(shared.other, n=32).read)
    ok(post(shared, "/pause?mode=keep&clear_cache=false", None, key=A))
    wait_for(lambda: not any(each["running"] + each["waiting"] for each in shared.workers()))
    assert not reading.done()
    ok(post(shared, "/resume", None, key=A))
    reasons, tokens, scores = reading.result()
    assert reasons == {"length"} and len(tokens) == Long.LENGTH
    again = completion(shared, A, prompt=PROMPT + tokens, max_tokens=0, echo=True, logprobs=0)["choices"][0]
    assert again["logprobs"]["token_logprobs"][len(PROMPT) :] == pytest.approx(scores, abs=TOLERANCE)


def test_a_pause_waits_for_running_requests_or_aborts_them(shared, pool):
    reading = pool.submit(Long(shared.other, n=8).read)
    ok(post(shared, "/pause?mode=wait", None, key=A))
    assert open_requests(shared) == 0 and reading.result()[0] == {"length"}
    ok(post(shared, "/resume", None, key=A))

    stream = Long(shared.other)
    ok(post(shared, "/pause", None, key=A))
    reasons, tokens, _ = stream.read()
    assert reasons == {"abort"} and len(tokens) < Long.LENGTH


def test_requests_are_aborted_by_id_even_before_they_begin(shared, pool):
    stream = Long(shared.other)
    ok(post(shared, "/pause?mode=keep", None, key=A))
    held = {name: pool.submit(completion, shared, A, request_id=name, n=2) for name in ("one", "two")}
    wait_for(lambda: open_requests(shared) == 3)
    ids = {"request_ids": [stream.first["id"], "one", "unknown"]}
    assert ok(post(shared, "/abort_requests", ids, key=A)) == {"status": "aborted", "aborted": 2}
    assert stream.read()[0] == {"abort"}
    assert [(each["finish_reason"], each["text"]) for each in held["one"].result()["choices"]] == [
        ("abort", "")
    ] * 2
    ok(post(shared, "/resume", None, key=A))
    assert held["two"].result()["choices"][0]["finish_reason"] == "length"


def abort_while_paused(shared, pool, route, body, name):
    """The events of a stream that the client calls `call-1`, and that is aborted as `name`."""
    ok(post(shared, "/pause", None, key=A))
    held = pool.submit(
        post, shared, route, body | {"stream": True}, key=A, headers={"X-Request-Id": "call-1"}
    )
    wait_for(lambda: open_requests(shared) == 1)
    assert ok(post(shared, "/abort_requests", {"request_ids": [name]}, key=A))["aborted"] == 1
    return events(held.result().text)


def test_responses_and_messages_are_aborted_by_their_own_ids(shared, pool):
    last = abort_while_paused(shared, pool, "/v1/responses", {"input": "Hi"}, "resp_call-1")[-1]
    assert (last["response"]["id"], last["response"]["status"]) == ("resp_call-1", "incomplete")
    body = {"model": "r16", "max_tokens": 4, "messages": [{"role": "user", "content": "Hi"}]}
    start, *_, delta, _ = abort_while_paused(shared, pool, "/v1/messages", body, "msg_call-1")
    assert (start["message"]["id"], delta["delta"]["stop_reason"]) == ("msg_call-1", "pause_turn")


def test_an_aborted_lorax_stream_has_its_last_event(shared, pool):
    body = {"inputs": "Hi", "parameters": {"details": True}}
    (last,) = abort_while_paused(shared, pool, "/generate_stream", body, "call-1")
    assert (last["generated_text"], last["details"]["finish_reason"]) == ("", "length")
    assert (last["token"]["text"], last["token"]["special"]) == ("", True)


def test_a_reset_forgets_one_tenants_prefixes_on_every_front(shared):
    def cached(key):
        return completion(shared.other, key, cache_salt="reset")["usage"]["prompt_tokens_details"][
            "cached_tokens"
        ]

    assert [cached(key) > 0 for key in (A, B, A, B)] == [False, False, True, True]
    assert ok(post(shared, "/reset_prefix_cache?reset_running_requests=true", None, key=A)) == {
        "success": True
    }
    assert [cached(key) > 0 for key in (A, B, A)] == [False, True, True]


@pytest.mark.parametrize("node", ["b", "head"])
def test_a_front_that_restarts_learns_of_the_pause(shared, pool, node):
    ok(post(shared, "/pause", None, key=A))
    pid = shared.nodes()[node]["pid"]
    os.kill(pid, signal.SIGKILL)

    def is_back():
        with contextlib.suppress(AssertionError):
            return all(each["state"] == "ready" and each["pid"] != pid for each in shared.nodes().values())

    wait_for(is_back)
    front = shared if node == "head" else shared.other
    completion(front, B)
    held = pool.submit(completion, front, A)
    wait_for(lambda: open_requests(shared) == 1 or held.done())
    completion(front, B)
    assert not held.done()
    ok(post(front, "/resume", None, key=A))
    held.result()


def test_steering_refuses_what_it_cannot_honour(cluster, shared):
    assert post(cluster, "/pause?mode=later", None).json()["error"]["param"] == "mode"
    assert post(cluster, "/pause?mod=keep", None).json()["error"]["param"] == "mod"
    assert post(cluster, "/pause", {"mode": "keep"}).json()["error"]["param"] == "mode"
    assert post(cluster, "/pause", None, headers={"X-Forwarded-For": "192.0.2.1"}).status_code == 403
    assert post(shared, "/pause", None).status_code == 401
    assert ok(get(cluster, "/is_paused")) == {"is_paused": False}
