"""What tenants are billed."""

import csv
import io
import json
import os
import random
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import ADAPTERS, adapters, head, run, wait_for, worker
from http_tools import ENDLESS, SHORT, case, events, get, metric, post, wait_until_idle
from streams import ready

FIGURES = ["requests", "prompt_tokens", "cached_tokens", "generated_tokens"]
FORMULA = '=HYPERLINK("x"),1'
TENANTS = {name: {"key": name} for name in ("a", "b", "c", "d")} | {"ops": {"key": "ops", "admin": True}}


@pytest.fixture(scope="module")
def cluster(start_module_cluster):
    registered = adapters("r5") | {FORMULA: ADAPTERS / "llama/r1"}
    return start_module_cluster(tenants=TENANTS, adapters=registered, log_format="json")


def billed(cluster, tenant, query=""):
    rows = get(cluster, f"/v1/usage?tenant={tenant}&{query}", key="ops").json()["data"]
    return sum((Counter({figure: row[figure] for figure in FIGURES}) for row in rows), Counter())


def told(usage):
    cached = usage["prompt_tokens_details"]["cached_tokens"]
    return +Counter(
        dict(zip(FIGURES, [1, usage["prompt_tokens"], cached, usage["completion_tokens"]], strict=True))
    )


def read_and_leave(cluster, key, count, **fields):
    received = 0
    with post(
        cluster, "/v1/completions", ENDLESS | {"return_token_ids": True} | fields, key=key, stream=True
    ) as reply:
        for line in reply.iter_lines():
            received += sum(len(event["choices"][0].get("token_ids", [])) for event in events(line.decode()))
            if received >= count:
                break
    return received


def test_a_tenant_is_billed_what_it_was_told(cluster):
    request = {"model": "r5", "prompt": case("r5")["prompt"], "max_tokens": 5}
    bodies = [
        request,
        request,
        request | {"n": 3},
        request | {"model": "r5@1"},
        request | {"prompt": ["The", "A b"]},
    ]
    total = sum(
        (told(post(cluster, "/v1/completions", body, key="a").json()["usage"]) for body in bodies), Counter()
    )
    assert post(cluster, "/v1/completions", request | {"max_tokens": 10**6}, key="a").status_code == 400
    assert total["cached_tokens"] > 0
    assert get(cluster, "/v1/usage", key="a").json() == {"data": [{"tenant": "a", "adapter": "r5", **total}]}

    now = int(time.time())
    assert billed(cluster, "a", f"adapter=r5&since={now - 3600}&until={now + 1}&by=hour") == total
    assert not any(
        billed(cluster, "a", query) for query in ("adapter=base", f"since={now + 3600}", "until=2020-01-01")
    )
    assert get(cluster, "/v1/usage?since=yesterday", key="a").status_code == 400
    assert get(cluster, "/v1/usage?tenant=a", key="b").status_code == 403
    assert "a" not in [row["tenant"] for row in get(cluster, "/v1/usage", key="b").json()["data"]]


def test_an_abandoned_stream_is_billed_counted_and_logged(cluster):
    received = read_and_leave(cluster, "b", 50, n=16)
    wait_until_idle(cluster)
    generated = wait_for(lambda: billed(cluster, "b")["generated_tokens"])
    assert received <= generated < 16 * 2000
    assert metric(cluster, "troupe_tenant_tokens_total", tenant="b", kind="generated") >= received
    (line,) = [line for line in map(json.loads, cluster.log.splitlines()) if line.get("status") == 499]
    assert line["tenant"] == "b" and line["generated_tokens"] >= received


def test_a_name_stays_text_in_csv(cluster):
    post(cluster, "/v1/completions", SHORT | {"model": FORMULA}, key="c")
    for text in (
        get(cluster, "/v1/usage?format=csv", key="c").text,
        cluster.run("usage", "--tenant", "c", "--csv").stdout,
        run("usage", cluster.url, "--api-key", "c", "--csv", "--since", "2020-01-01").stdout,
    ):
        heading, row = csv.reader(io.StringIO(text))
        assert heading == ["tenant", "adapter", *FIGURES] and row[:3] == ["c", f"'{FORMULA}", "1"]
    assert FORMULA in cluster.run("usage", "--by-hour").stdout


def test_usage_survives_restarts_and_the_heads_absence(start_cluster):
    cluster = start_cluster(tenants=TENANTS, nodes=[head(), worker("a", http="127.0.0.1:0")])
    total = Counter()

    def ask_each_front():
        for _ in range(2):
            cluster.urls.reverse()
            total.update(told(post(cluster, "/v1/completions", SHORT, key="a").json()["usage"]))

    ask_each_front()
    cluster.down()
    assert billed(cluster.up(), "a") == total

    ask_each_front()
    time.sleep(5)  # what a crash may lose
    for node in cluster.nodes().values():
        os.kill(node["pid"], signal.SIGKILL)
    assert billed(cluster.up(), "a") == total

    # The other front's books wait on its own disk.
    pids = {name: node["pid"] for name, node in cluster.nodes().items()}
    os.kill(pids["head"], signal.SIGSTOP)
    cluster.urls.reverse()
    total.update(told(post(cluster, "/v1/completions", SHORT, key="a").json()["usage"]))
    time.sleep(5)
    for pid in pids.values():
        os.kill(pid, signal.SIGKILL)
    cluster.up()
    wait_for(lambda: billed(cluster, "a") == total, "the front's saved usage")


def test_billing_is_exact_through_faults_and_vanishing_clients(start_cluster):
    requests = int(os.environ.get("TROUPE_CHAOS_REQUESTS", "200"))
    names = ["x", "y", "z"]
    nodes = [head(), *map(worker, names)]
    cluster = start_cluster(nodes=nodes, tenants=TENANTS, adapters=adapters("r5"), peer_timeout="3s")
    stopping = threading.Event()
    totals = {key: Counter() for key in "abcd"}

    def finish(key):
        chance = random.Random(key)
        while not stopping.is_set():
            fields = {"model": "r5", "max_tokens": chance.randint(1, 400), "n": chance.randint(1, 3)}
            body = (
                ENDLESS | fields | {"prompt": case("r5")["prompt"], "stream_options": {"include_usage": True}}
            )
            usage = events(post(cluster, "/v1/completions", body, key=key).text)[-1]["usage"]
            assert usage["completion_tokens"] == fields["max_tokens"] * fields["n"]
            totals[key].update(told(usage))

    def vanish(key):
        chance = random.Random(key)
        while not stopping.is_set():
            totals[key].update(
                requests=1, generated_tokens=read_and_leave(cluster, key, chance.randint(1, 200))
            )

    chance = random.Random(1)
    with ThreadPoolExecutor(4) as pool:
        clients = [pool.submit(finish if key in "ab" else vanish, key) for key in totals]
        try:
            while (
                cluster.log.count("resumes after") < 3
                or sum(each["requests"] for each in totals.values()) < requests
            ):
                assert not any(client.done() for client in clients)
                name = chance.choice(names)
                pid = cluster.nodes()[name]["pid"]
                if chance.random() < 0.6:
                    os.kill(pid, signal.SIGKILL)
                    wait_for(lambda name=name, pid=pid: cluster.nodes().get(name, {}).get("pid", pid) != pid)
                else:
                    cluster.edit(nodes=[node for node in nodes if node["name"] != name]).up()
                    cluster.edit(nodes=nodes).up()
                wait_for(lambda name=name: ready(cluster, name))
        finally:
            stopping.set()
            for client in clients:
                client.result()

    wait_until_idle(cluster)
    for key, total in totals.items():
        bill = billed(cluster, key)
        print(key, dict(total), dict(bill))
        if key in "ab":
            assert bill == total
        else:
            assert (
                bill["requests"] == total["requests"]
                and bill["generated_tokens"] >= total["generated_tokens"]
            )
    print(f"{cluster.log.count('resumes after')} resumed")
