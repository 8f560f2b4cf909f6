"""Nodes come and go while requests run."""

import contextlib
import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

from harness import (
    ADAPTERS,
    DEVICE,
    MODELS,
    PROGRAM,
    adapters,
    check_answer,
    complete,
    head,
    run,
    wait_for,
    worker,
)

SMALL_WORKER = ["--devices", DEVICE, "--pool", "32MiB", "--threads", "1"]


@contextlib.contextmanager
def load(request, clients=2, pause=0.05):
    """Repeats `request` until the block ends, and fails if any of them did."""
    done = threading.Event()

    def repeat():
        request()
        while not done.wait(pause):
            request()

    with ThreadPoolExecutor(clients) as pool:
        running = [pool.submit(repeat) for _ in range(clients)]
        try:
            yield
        finally:
            done.set()
    for client in running:
        client.result()


def ready(cluster):
    return {name: node["pid"] for name, node in cluster.nodes().items() if node["state"] == "ready"}


def test_edits_and_drains_drop_no_request(start_cluster):
    cluster = start_cluster()
    cluster.run("adapter add", "later", ADAPTERS / "llama/r5")
    before = ready(cluster)
    url = cluster.url

    with load(lambda: check_answer(url, "later", "r5")):
        assert ready(cluster.up()) == before

        cluster.edit(nodes=[head(), worker("a"), worker("b", http=0)]).up()
        assert ready(cluster).items() > before.items()
        check_answer(cluster.urls[1], "later", "r5")

        cluster.edit(nodes=[head(), worker("b", pool="16MiB"), worker("c")]).up()
        assert set(cluster.nodes()) == {"head", "b", "c"}
        assert cluster.nodes()["b"]["workers"][0]["pool"]["total_bytes"] == 16 << 20

        drained = ready(cluster)["c"]
        cluster.run("drain", "c")
        assert cluster.nodes()["c"]["state"] == "drained"
        assert drained not in cluster.processes()
        assert set(ready(cluster.up())) == {"head", "b", "c"}

        cluster.edit(nodes=[head(), worker("b", pool="16MiB"), worker("c"), worker("bad", pool=1)])
        assert "node bad" in cluster.run("up", "--detach", status=1).stderr
    assert ready(cluster)["head"] == before["head"]
    assert "nobody" in cluster.run("drain", "nobody", status=1).stderr


def test_the_adapters_follow_the_file(start_cluster, tmp_path):
    tuned = shutil.copytree(ADAPTERS / "llama/r1", tmp_path / "tuned")
    cluster = start_cluster(adapters={"tuned": tuned, **adapters("r5", "r16")})
    cluster.run("adapter add", "r5", ADAPTERS / "llama/r1", "--replace")

    shutil.copytree(ADAPTERS / "llama/r16", tuned, dirs_exist_ok=True)
    cluster.edit(adapters={"tuned": tuned, **adapters("r5")}).up()
    check_answer(cluster.url, "tuned", "r16")
    check_answer(cluster.url, "r5", "r1")
    assert [a["name"] for a in json.loads(cluster.run("adapter list", "--json").stdout)] == ["r5", "tuned"]

    shutil.rmtree(tuned)
    check_answer(cluster.up().url, "tuned", "r16")


def test_a_new_model_restarts_the_cluster(start_cluster):
    cluster = start_cluster()
    cluster.edit(model=cluster.folder / "missing").run("up", "--detach", status=1)
    check_answer(cluster.url, "base")
    check_answer(cluster.edit(model=MODELS / "qwen2").up().url, "base", model="qwen2")


def test_a_token_admits_one_machine(start_cluster):
    cluster = start_cluster(adapters=adapters("r5"))

    def token(*flags):
        return cluster.run("token", *flags).stdout.strip()

    def join(token, name, *flags, status=0):
        place = ["--name", name, "--state-dir", cluster.folder / name]
        return run("join", token, *place, *SMALL_WORKER, *flags, "--detach", status=status).stderr

    good = token()
    assert "does not accept" in join(good.replace(".", ".0", 1), "guest", status=1)
    assert "does not accept" in join(good.replace("-0.", "-1.", 1), "guest", status=1)
    assert "expired" in join(token("--valid-for", "0"), "guest", status=1)
    assert "named 'a' already" in join(good, "a", status=1)
    assert "model" in join(token(), "odd", "--model", MODELS / "qwen2", status=1).splitlines()[-1]
    join(good, "guest")
    assert "used already" in join(good, "second", status=1)

    cluster.run("drain", "a")
    check_answer(cluster.url, "r5")
    assert cluster.nodes()["guest"]["workers"][0]["completed"] == 1
    cluster.down()
    wait_for(lambda: not cluster.processes(), "the guest to stop with its cluster")


def test_workers_follow_the_load_from_1_to_3_to_1(make_cluster):
    """The second worker is a standby node, and the third comes from the user's command."""
    cluster = make_cluster(max_running=1, nodes=[head(), worker("a"), worker("b", standby=True)])
    rented = str(cluster.folder / "rented $HOME; {name}")
    start = [PROGRAM, "join", "{token}", "--name", "{name}", "--state-dir", rented, *SMALL_WORKER, "--detach"]
    rules = {"min": 1, "max": 3, "queue_delay": "20ms", "up_after": "500ms", "down_after": "1s"}
    cluster.edit(autoscale=rules | {"start": start, "stop": [PROGRAM, "down", rented]}).up()
    assert cluster.nodes()["b"]["state"] == "standby"

    def long_request():
        assert len(complete(cluster.url, "base", [1], max_tokens=500, ignore_eos=True)["token_ids"]) == 500

    with load(long_request, clients=16, pause=0):
        wait_for(lambda: len(ready(cluster)) == 4, "three workers")
    with load(lambda: check_answer(cluster.url, "base"), clients=1, pause=0.5):
        wait_for(lambda: set(ready(cluster)) == {"head", "a"}, "one worker")
        wait_for(lambda: len(cluster.processes()) == 3, "the others to end")
    assert len(list(cluster.folder.glob("rented $HOME; auto-*"))) == 1
