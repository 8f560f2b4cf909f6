"""Starting, stopping and recovering."""

import os
import signal
import socket
import stat

import pytest
from harness import (
    ADAPTERS,
    PATIENCE,
    adapters,
    check_answer,
    head,
    in_foreground,
    open_url,
    run,
    wait_for,
    worker,
)


def test_ctrl_c_leaves_no_process_even_after_failed_requests(make_cluster):
    cluster = make_cluster()
    with in_foreground("up", cluster.file, log=cluster.folder / "stderr") as process:
        url = process.stdout.readline().strip()
        check_answer(url, "base")
        assert open_url(f"{url}/v1/completions", {"model": "nobody", "prompt": "a"}).status == 404
        assert open_url(f"{url}/v1/completions", {"model": "base", "prompt": [1] * 5000}).status == 400
        assert len(cluster.processes()) == 3
        os.killpg(process.pid, signal.SIGINT)
        assert process.wait(PATIENCE) == 0
    assert cluster.processes() == []


def test_ctrl_c_while_it_starts(make_cluster):
    cluster = make_cluster()
    with in_foreground("up", cluster.file, log=cluster.folder / "stderr") as process:
        wait_for(cluster.processes)
        os.killpg(process.pid, signal.SIGINT)
        assert process.wait(PATIENCE) == 0
    assert cluster.processes() == []


@pytest.mark.parametrize("ending", ["down", "kill"])
def test_a_cluster_in_the_foreground_and_its_command_end_together(make_cluster, ending):
    cluster = make_cluster()
    with in_foreground("up", cluster.file, log=cluster.folder / "stderr") as process:
        assert process.stdout.readline()
        cluster.down() if ending == "down" else process.kill()
        assert process.wait(PATIENCE) == (0 if ending == "down" else -signal.SIGKILL)
    wait_for(lambda: not cluster.processes())


def test_down_lets_a_running_request_finish(start_cluster):
    cluster = start_cluster()
    body = {"model": "base", "prompt": [1], "max_tokens": 2000, "ignore_eos": True, "stream": True}
    with open_url(f"{cluster.url}/v1/completions", body) as stream:
        stream.readline()
        cluster.down()
        assert b'"finish_reason":"length"' in stream.read()
    assert cluster.processes() == []
    cluster.down()
    assert "not running" in cluster.run("status", status=1).stderr


def test_down_ends_a_frozen_node(start_cluster):
    cluster = start_cluster(peer_timeout="2s")
    os.kill(cluster.nodes()["a"]["pid"], signal.SIGSTOP)
    cluster.run("down", "--grace", "0")
    assert cluster.processes() == []


def test_recovery_after_kill_9(start_cluster):
    cluster = start_cluster(adapters=adapters("r1"))
    cluster.run("adapter add", "later", ADAPTERS / "llama/r5")
    url = cluster.url

    def kill(*pids):
        for pid in pids:
            os.kill(pid, signal.SIGKILL)

    def pid_if_ready(name):
        node = cluster.nodes()[name]
        return node["pid"] if node["state"] == "ready" else None

    # The supervisor restarts a node by itself.
    first = pid_if_ready("a")
    kill(first)
    second = wait_for(lambda: pid_if_ready("a") not in (None, first) and pid_if_ready("a"))
    check_answer(url, "later", "r5")

    # The worker outlives its head and its supervisor.
    kill(*set(cluster.processes()) - {second})
    cluster.up()
    assert pid_if_ready("a") == second
    check_answer(url, "r1")

    kill(*cluster.processes())
    assert cluster.up().url == url
    check_answer(url, "later", "r5")


def test_keys_that_are_half_replaced_harm_no_node(start_cluster):
    cluster = start_cluster()
    folder = cluster.state_dir / "nodes"

    def restart(name):
        pid = cluster.nodes()[name]["pid"]
        os.kill(pid, signal.SIGKILL)
        check_answer(cluster.up().url, "base")
        assert cluster.nodes()[name]["pid"] != pid

    # A running node dials its new head with the keys that it started with.
    whole = (folder / "a/node.key").read_text()
    (folder / "a/node.key").write_text("")
    restart("head")

    (folder / "a/node.key").write_text(whole)
    (folder / "a/node.pem").write_text((folder / "head/node.pem").read_text())
    pid = cluster.nodes()["a"]["pid"]
    os.kill(pid, signal.SIGKILL)
    wait_for(lambda: (node := cluster.nodes()["a"])["state"] == "ready" and node["pid"] != pid)


def test_a_node_that_keeps_failing_restarts_ever_more_slowly(start_cluster):
    cluster = start_cluster()
    pid = cluster.nodes()["a"]["pid"]
    key = cluster.state_dir / "nodes/a/node.key"
    assert stat.S_IMODE(key.stat().st_mode) == 0o600
    key.unlink()
    os.kill(pid, signal.SIGKILL)

    log = cluster.state_dir / "logs/_supervisor.log"
    wait_for(lambda: "next start in 800 ms" in log.read_text())
    assert "node.key" in cluster.log
    check_answer(cluster.up().url, "base")


@pytest.mark.parametrize(
    "settings, cause",
    [
        ({"model": "./missing"}, "missing"),
        ({"adapters": {"sql": "missing"}}, "adapter 'sql'"),
        ({"adapters": adapters("r5", model="qwen2")}, "shape"),
        ({"nodes": [head(), worker("a", devices=["cuda:99"])]}, "node a"),
        ({"nodes": [head(), worker("a", pool=1)]}, "can't hold one page"),
        ({"adaptors": {}}, "the nearest known key is 'adapters'"),
    ],
)
def test_a_start_that_fails_names_the_cause_and_leaves_nothing(make_cluster, settings, cause):
    cluster = make_cluster(**settings)
    assert cause in cluster.run("up", "--detach", status=1).stderr.splitlines()[-1]
    assert cluster.processes() == []


@pytest.mark.parametrize("use", ["http", "port"])
def test_a_port_in_use(make_cluster, use):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        cluster = make_cluster(nodes=[head(**{use: port}), worker("a")])
        message = cluster.run("up", "--detach", status=1).stderr.splitlines()[-1]
    assert str(port) in message and "in use" in message
    assert cluster.processes() == []


def test_exit_statuses(tmp_path):
    assert run("--version").stdout.startswith("Troupe ")
    assert "--detach" in run("up", "--help").stdout
    for wrong in [(), ("up",), ("sideways",), ("adapter",), ("down", "nodes.yaml", "--grace", "soon")]:
        assert run(*wrong, status=2).stdout == ""
    assert "missing.yaml" in run("up", tmp_path / "missing.yaml", status=1).stderr
