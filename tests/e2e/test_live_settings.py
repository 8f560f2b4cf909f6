"""Tenants, keys and other settings that change in a running cluster."""

import contextlib
import json
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import pytest
from harness import ADAPTERS, head, run, wait_for, worker
from http_tools import ENDLESS, SHORT, events, frozen, get, metric, post, raw_post, send

OPS = {"ops": {"key": "ops", "admin": True}}


def status_with(cluster, key, **fields):
    return post(cluster, "/v1/completions", SHORT | fields, key=key).status_code


def read_to_the_end(connection):
    received = b""
    while not received.endswith(b"\r\n0\r\n\r\n") and (piece := connection.recv(1 << 16)):
        received += piece
    return received.decode(errors="replace")


@contextlib.contextmanager
def knocking(cluster):
    """Opens one connection after another, and fails if any is refused."""
    done = threading.Event()

    def knock():
        while not done.wait(0.01):
            assert get(cluster, "/v2/health/live").status_code == 200

    with ThreadPoolExecutor(1) as pool:
        knocks = pool.submit(knock)
        try:
            yield
        finally:
            done.set()
    knocks.result()


def test_a_tenant_is_added_and_a_key_rotated_under_200_streams(start_cluster):
    cluster = start_cluster(
        tenants=OPS | {"acme": {"key": "old"}}, nodes=[head(), worker("a", pool="256MiB")]
    )
    pids = [node["pid"] for node in cluster.nodes().values()]
    with contextlib.ExitStack() as stack:
        stack.enter_context(knocking(cluster))
        body = ENDLESS | {"max_tokens": 1000}
        streams = [stack.enter_context(raw_post(cluster, "/v1/completions", body, "old")) for _ in range(200)]
        wait_for(lambda: metric(cluster, "troupe_worker_requests") == 200)
        cluster.edit(tenants=OPS | {"acme": {"key": "new"}, "late": {"key": "late"}}).up()
        stored = cluster.run("tenant add", "stored").stdout.strip()
        rotated = cluster.run("tenant rekey", "stored").stdout.strip()
        statuses = [
            get(cluster, "/v1/models", key=key).status_code for key in ("old", "new", "late", stored, rotated)
        ]
        assert statuses == [401, 200, 200, 401, 200]
        assert metric(cluster, "troupe_worker_requests") > 0
        with ThreadPoolExecutor(200) as pool:
            for text in pool.map(read_to_the_end, streams):
                assert '"finish_reason":"length"' in text and "data: [DONE]" in text
    assert [node["pid"] for node in cluster.nodes().values()] == pids


def test_limits_folders_and_the_log_level_need_no_restart(start_cluster):
    cluster = start_cluster(log_level="error")
    pids = [node["pid"] for node in cluster.nodes().values()]
    assert [status_with(cluster, None, model="r5"), status_with(cluster, None, prompt="a" * 1500)] == [
        404,
        200,
    ]
    assert "/v1/completions" not in cluster.log

    cluster.edit(log_level="info", adapter_dirs=[ADAPTERS / "llama"], limits={"body": "1KiB"}).up()
    assert [status_with(cluster, None, model="r5"), status_with(cluster, None, prompt="a" * 1500)] == [
        200,
        413,
    ]
    wait_for(lambda: "/v1/completions" in cluster.log)
    assert [node["pid"] for node in cluster.nodes().values()] == pids


@pytest.mark.parametrize("node", ["head", "edge"])
def test_a_front_that_restarts_accepts_until_its_streams_end_and_tells_those_that_it_cuts(
    start_cluster, node
):
    def nodes(**changes):
        fronts = [head(), {"name": "edge", "devices": [], "http": "127.0.0.1:0"}]
        return [*(front | (changes if front["name"] == node else {}) for front in fronts), worker("a")]

    cluster = start_cluster(nodes=nodes(), grace="4s")
    cluster.urls = [cluster.urls[node == "edge"]]
    with raw_post(cluster, "/v1/completions", ENDLESS | {"n": 128}) as stream, ThreadPoolExecutor(2) as pool:
        stream.recv(1)
        rest = pool.submit(read_to_the_end, stream)
        restart = pool.submit(cluster.edit(nodes=nodes(host_cache="64MiB")).run, "up", "--detach")
        wait_for(lambda: f"{node} info: stopping" in cluster.log)
        with frozen(cluster, "a"):
            assert post(cluster, "/tokenize", {"prompt": "The"}).status_code == 200
            last = rest.result().rpartition("data: {")[2].partition("\n")[0]
        restart.result()
    assert events("data: {" + last)[0]["error"]["message"]
    assert status_with(cluster, None) == 200


def test_stored_tenants_work_on_every_front_and_outlast_a_restart(start_cluster):
    cluster = start_cluster(
        tenants=OPS, nodes=[head(), worker("a", http="127.0.0.1:0")], adapter_dirs=[ADAPTERS / "llama"]
    )

    def on_each_front(key, **fields):
        statuses = set()
        for _ in range(2):
            cluster.urls.reverse()
            statuses.add(status_with(cluster, key, **fields))
        return statuses

    made = post(
        cluster, "/v1/tenants", {"name": "acme", "adapters": ["r1*"], "admin": True}, key="ops"
    ).json()
    key = made["key"]
    assert made == {"name": "acme", "key": key}
    assert [on_each_front(key, model=model) for model in ("r1", "r5")] == [{200}, {403}]
    for method, path in [
        ("GET", ""),
        ("POST", ""),
        ("POST", "/acme"),
        ("POST", "/acme/key"),
        ("DELETE", "/acme"),
    ]:
        assert send(cluster, method, f"/v1/tenants{path}", key=key, json={}).status_code == 403
    for body, status in [
        ({"name": "acme"}, 409),
        ({"name": "ops"}, 409),
        ({"name": "thief", "key": "ops"}, 409),
        ({"name": "new", "weight": 0}, 400),
        ({"name": "new", "key_env": "HOME"}, 400),
        ({"name": "a\nb"}, 400),
    ]:
        assert post(cluster, "/v1/tenants", body, key="ops").status_code == status, body
    assert send(cluster, "DELETE", "/v1/tenants/ops", key="ops").status_code == 409

    run("tenant", "update", cluster.url, "acme", "--adapters", "r5", "--api-key", "ops")
    cluster.run("tenant update", "acme", "--weight", 3)
    assert [on_each_front(key, model=model) for model in ("r1", "r5")] == [{403}, {200}]
    listed = json.loads(cluster.run("tenant list", "--json").stdout)
    assert listed == get(cluster, "/v1/tenants", key="ops").json()["data"]
    assert [(each["name"], each["stored"], each["weight"], each["admin"]) for each in listed] == [
        ("acme", True, 3, True),
        ("ops", False, 1, True),
    ]

    cluster.down()
    assert not any(
        key.encode() in file.read_bytes() for file in cluster.state_dir.rglob("*") if file.is_file()
    )
    cluster.up()
    assert on_each_front(key) == {200}
    assert send(cluster, "DELETE", "/v1/tenants/acme", key="ops").ok
    assert on_each_front(key) == {401}


def test_the_first_stored_tenant_closes_an_open_cluster(start_cluster):
    cluster = start_cluster()
    assert status_with(cluster, None) == 200
    key = cluster.run("tenant add", "first", "--tokens-per-minute", 60).stdout.strip()
    assert status_with(cluster, None) == 401
    assert status_with(cluster, key, max_tokens=1000, ignore_eos=True) == 200
    reply = post(cluster, "/v1/completions", SHORT, key=key)
    assert reply.status_code == 429 and 800 < int(reply.headers["Retry-After"]) < 1100
    assert "--open" in cluster.run("tenant remove", "first", status=1).stderr
    cluster.run("tenant remove", "first", "--open")
    assert status_with(cluster, None) == 200


def test_a_key_that_is_taken_away_stays_so(start_cluster):
    cluster = start_cluster(tenants=OPS, nodes=[head(), worker("a", http="127.0.0.1:0")])
    key = cluster.run("tenant add", "leaving", "--admin").stdout.strip()
    body = '{"name": "heir", "admin": true}'
    with socket.create_connection(("127.0.0.1", urlsplit(cluster.url).port)) as slow:
        opening = f"POST /v1/tenants HTTP/1.1\r\nAuthorization: Bearer {key}\r\nContent-Length: {len(body)}"
        slow.sendall(f"{opening}\r\n\r\n{body[:-1]}".encode())
        cluster.urls.reverse()
        assert status_with(cluster, key) == 200
        cluster.run("tenant remove", "leaving")
        slow.sendall(b"}")
        assert slow.recv(12) == b"HTTP/1.1 401"
    time.sleep(1)  # in which the other front is idle
    with frozen(cluster, "head"):
        assert status_with(cluster, key) == 401


def test_no_update_of_a_tenant_undoes_another(start_cluster):
    cluster = start_cluster(tenants=OPS)
    post(cluster, "/v1/tenants", {"name": "acme"}, key="ops")
    changes = [{"weight": 2}, {"admin": True}, {"tokens_per_minute": 9}, {"requests_per_minute": 9}]
    with ThreadPoolExecutor(4) as pool:
        statuses = list(
            pool.map(lambda change: post(cluster, "/v1/tenants/acme", change, key="ops").status_code, changes)
        )
    acme = get(cluster, "/v1/tenants", key="ops").json()["data"][0]
    assert statuses == [200 if change.items() <= acme.items() else 409 for change in changes]
    assert 200 in statuses
