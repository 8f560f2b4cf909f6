"""Streams outlive the processes that serve them.

TROUPE_CHAOS_REQUESTS and TROUPE_CHAOS_SEED set the chaos run's length and its faults.
"""

import contextlib
import http.client
import json
import os
import random
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import pytest
from harness import ADAPTERS, MODELS, PATIENCE, adapters, check_answer, complete, head, wait_for, worker
from streams import PROMPT, check_unbroken, interrupt_streams, ready, stream

NAMES = ["r1", "r5", "r16", "r200"]


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_a_stream_goes_on_when_its_worker_is_killed_or_frozen(start_cluster, fault):
    cluster = start_cluster(
        nodes=[head(), worker("a"), worker("b")], adapters=adapters("r5"), peer_timeout="3s"
    )
    victim = cluster.nodes()["a"]["pid"]
    try:
        interrupt_streams(cluster.url, lambda: os.kill(victim, fault))
    finally:
        if fault == signal.SIGSTOP:
            os.kill(victim, signal.SIGCONT)
    assert "resumes after" in cluster.log
    wait_for(lambda: ready(cluster, "a"), "the node's return")
    wait_for(lambda: all(each["pool"]["kv_bytes"] == 0 for each in cluster.workers()), "empty pools")


def test_recurrent_layers_and_experts_go_on_at_another_worker(start_cluster):
    model = "qwen3_next"
    cluster = start_cluster(
        model=MODELS / model,
        nodes=[head(), worker("a"), worker("b")],
        adapters=adapters("fused", model=model),
    )
    victim = cluster.nodes()["a"]["pid"]
    list(stream(cluster.url, "fused", 1, n=32))
    tokens = stream(cluster.url, "fused", 600, n=32, seed=1)
    received = [next(tokens) for _ in range(128)]
    os.kill(victim, signal.SIGKILL)
    received += tokens
    assert "resumes after" in cluster.log
    for choice in range(0, 32, 3):
        _, ids, scores = zip(*(each for each in received if each[0] == choice), strict=True)
        again = complete(cluster.url, "fused", [*PROMPT, *ids], max_tokens=0, echo=True, logprobs=0)
        assert len(ids) == 600
        assert again["logprobs"]["token_logprobs"][len(PROMPT) :] == pytest.approx(scores, abs=0.01)


def test_workers_cancel_a_dead_fronts_requests(start_cluster):
    front = {"name": "front", "devices": [], "http": "127.0.0.1:0"}
    cluster = start_cluster(nodes=[head(), front, worker("a")])
    tokens = stream(cluster.urls[1], "base", 1900, n=128)
    next(tokens)
    os.kill(cluster.nodes()["front"]["pid"], signal.SIGKILL)
    wait_for(
        lambda: all(each["running"] + each["waiting"] == 0 for each in cluster.workers()), "an idle worker"
    )
    assert cluster.workers()[0]["completed"] < 128
    check_answer(cluster.url, "base")


def test_a_front_that_was_frozen_through_changes_serves_no_old_name(start_cluster):
    front = {"name": "front", "devices": [], "http": "127.0.0.1:0"}
    cluster = start_cluster(
        nodes=[head(), front, worker("a")], adapters=adapters("r1", "r5"), peer_timeout="3s"
    )
    connections = {}
    for name in ["r1", "r5"]:
        check_answer(cluster.urls[1], name)
        connections[name] = http.client.HTTPConnection(urlsplit(cluster.urls[1]).netloc, timeout=PATIENCE)
    pid = cluster.nodes()["front"]["pid"]
    os.kill(pid, signal.SIGSTOP)
    try:
        cluster.run("adapter remove", "r1")
        cluster.run("adapter add", "r5", ADAPTERS / "llama/r16", "--replace")
        for name, connection in connections.items():
            connection.request("POST", "/v1/completions", json.dumps({"model": name, "prompt": [1]}))
    finally:
        os.kill(pid, signal.SIGCONT)
    (replaced,) = json.loads(cluster.run("adapter list", "--json").stdout)
    with contextlib.closing(connections["r1"]), contextlib.closing(connections["r5"]):
        assert connections["r1"].getresponse().status == 404
        assert json.load(connections["r5"].getresponse())["system_fingerprint"] == replaced["fingerprint"]


def test_a_drain_outlasts_a_restart_of_the_head(start_cluster):
    cluster = start_cluster()
    assert "without draining" not in cluster.edit(max_running=2).run("up", "--detach").stderr
    assert "node a is drained" in cluster.log

    nodes = cluster.nodes()
    os.kill(nodes["a"]["pid"], signal.SIGSTOP)  # so that the drain can't end
    with ThreadPoolExecutor() as pool:
        try:
            drain = pool.submit(cluster.run, "drain", "a")
            time.sleep(1)
            os.kill(nodes["head"]["pid"], signal.SIGKILL)
        finally:
            os.kill(nodes["a"]["pid"], signal.SIGCONT)
        assert "drained a" in drain.result().stdout
    assert nodes["a"]["pid"] not in cluster.processes()


def test_a_connection_that_never_finishes_its_handshake_is_closed(start_cluster):
    cluster = start_cluster()
    address = ("127.0.0.1", cluster.nodes()["head"]["port"])
    with socket.create_connection(address, PATIENCE) as silent:
        with socket.create_connection(address, PATIENCE) as halting:
            halting.sendall(b"\x16\x03")
            for connection in [silent, halting]:
                with contextlib.suppress(ConnectionResetError):
                    while connection.recv(4096):  # TLS may say why
                        pass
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

    def resumed():
        return cluster.log.count("resumes after")

    chance = random.Random(seed)
    load = Load(cluster.url, seed)
    faults = 0
    with ThreadPoolExecutor(len(load.finished)) as pool:
        clients = [pool.submit(load.run, client) for client in range(len(load.finished))]
        try:
            while not load.stopping.is_set() and (
                sum(load.finished) < requests or (not resumed() and faults < 30)
            ):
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
    print(f"{sum(load.finished)} requests, {faults} faults, {resumed()} resumed")
    assert resumed()
