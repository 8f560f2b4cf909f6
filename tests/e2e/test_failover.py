"""Streams outlive the processes that serve them.

TROUPE_CHAOS_REQUESTS and TROUPE_CHAOS_SEED set the chaos run's length and its faults.
"""

import json
import os
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import adapters, answers, check_answer, complete, head, open_url, wait_for, worker

NAMES = ["r1", "r5", "r16", "r200"]
PROMPT = answers()["base"]["cases"][0]["prompt"]


def stream(url, model, length, **fields):
    """Yields (choice, token id, log-probability)."""
    body = {"model": model, "prompt": PROMPT, "max_tokens": length, "ignore_eos": True, "logprobs": 0}
    with open_url(f"{url}/v1/completions", body | {"stream": True, "return_token_ids": True} | fields) as reply:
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


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_a_stream_goes_on_when_its_worker_is_killed_or_frozen(start_cluster, fault):
    cluster = start_cluster(nodes=[head(), worker("a"), worker("b")], adapters=adapters("r5"), peer_timeout="3s")
    victim = cluster.nodes()["a"]["pid"]
    tokens = stream(cluster.url, "r5", 1200, n=24, seed=1)  # enough to need both workers
    received, begun = [], set()
    while len(begun) < 24:
        received.append(next(tokens))
        begun.add(received[-1][0])
    os.kill(victim, fault)
    try:
        received += tokens
    finally:
        if fault == signal.SIGSTOP:
            os.kill(victim, signal.SIGCONT)

    assert "resumes after" in cluster.log
    for choice in begun:
        check_unbroken(cluster.url, "r5", 1200, [each for each in received if each[0] == choice])
    wait_for(lambda: ready(cluster, "a"), "the node's return")
    wait_for(lambda: all(each["pool"]["kv_bytes"] == 0 for each in cluster.workers()), "empty pools")


def test_workers_cancel_a_dead_fronts_requests(start_cluster):
    front = {"name": "front", "devices": [], "http": "127.0.0.1:0"}
    cluster = start_cluster(nodes=[head(), front, worker("a")])
    tokens = stream(cluster.urls[1], "base", 1900, n=128)
    next(tokens)
    os.kill(cluster.nodes()["front"]["pid"], signal.SIGKILL)
    wait_for(lambda: all(each["running"] + each["waiting"] == 0 for each in cluster.workers()), "an idle worker")
    assert cluster.workers()[0]["completed"] < 128
    check_answer(cluster.url, "base")


class Load:
    """Clients that check each answer, and that can wait for all requests that began before now."""

    def __init__(self, url, seed):
        self.url = url
        self.seed = seed
        self.finished = [0] * 6
        self.stopping = threading.Event()

    def run(self, client):
        chance = random.Random(f"{self.seed} {client}")
        try:
            while not self.stopping.is_set():
                name = chance.choice(["base", *NAMES])
                if chance.random() < 0.8:
                    check_answer(self.url, name, case=chance.randrange(2))
                else:
                    received = list(stream(self.url, name, 200, seed=chance.randrange(2**31)))
                    check_unbroken(self.url, name, 200, received)
                self.finished[client] += 1
        finally:
            self.stopping.set()

    def turn_over(self):
        before = list(self.finished)
        wait_for(
            lambda: self.stopping.is_set() or all(map(int.__gt__, self.finished, before)),
            "the requests that met a fault",
        )


def test_a_seeded_run_of_kills_freezes_joins_and_drains_fails_no_request(start_cluster):
    seed = int(os.environ.get("TROUPE_CHAOS_SEED", "1"))
    requests = int(os.environ.get("TROUPE_CHAOS_REQUESTS", "300"))
    names = ["a", "b", "c"]
    nodes = [head(), *map(worker, names)]
    cluster = start_cluster(nodes=nodes, adapters=adapters(*NAMES), peer_timeout="3s")

    def kill(name, pid):
        os.kill(pid, signal.SIGKILL)
        wait_for(lambda: cluster.nodes().get(name, {}).get("pid", pid) != pid, "a restart")

    def freeze(name, pid):
        os.kill(pid, signal.SIGSTOP)
        try:
            wait_for(lambda: not ready(cluster, name), "the freeze to be noticed")
            time.sleep(chance.random())
        finally:
            os.kill(pid, signal.SIGCONT)

    def drain_and_join(name, _):
        cluster.edit(nodes=[node for node in nodes if node["name"] != name]).up()
        cluster.edit(nodes=nodes).up()

    chance = random.Random(seed)
    load = Load(cluster.url, seed)
    faults = 0
    with ThreadPoolExecutor(len(load.finished)) as pool:
        clients = [pool.submit(load.run, client) for client in range(len(load.finished))]
        try:
            while not load.stopping.is_set() and (faults == 0 or sum(load.finished) < requests):
                for fault in chance.sample([kill, freeze, drain_and_join], 3):
                    name = chance.choice(names)
                    fault(name, cluster.nodes()[name]["pid"])
                    wait_for(lambda name=name: ready(cluster, name), f"the return of {name}")
                    load.turn_over()
                    faults += 1
        finally:
            load.stopping.set()
    for client in clients:
        client.result()
    print(f"{sum(load.finished)} requests, {faults} faults, {cluster.log.count('resumes after')} resumed")
