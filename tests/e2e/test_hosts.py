"""One nodes.yaml for three machines, reached over ssh."""

import contextlib

import pytest
from harness import ADAPTERS, Cluster, adapters, check_answer, head, wait_for, worker
from namespaces import ip, make_ssh_config, own_network, ssh_host, why_unavailable


@pytest.fixture
def three_hosts(tmp_path):
    if reason := why_unavailable():
        pytest.skip(reason)
    with own_network(), contextlib.ExitStack() as stack:
        cluster = Cluster(tmp_path, ssh_options=make_ssh_config(tmp_path), peer_timeout="4s")
        places = [
            {"host": stack.enter_context(ssh_host(tmp_path, n)), "state_dir": tmp_path / f"it's host {n}"}
            for n in (1, 2, 3)
        ]
        nodes = [head(**places[0]), worker("a", **places[1]), worker("b", **places[2])]
        stack.callback(cluster.close)
        yield cluster.edit(http="10.77.0.1:8000", nodes=nodes, adapters=adapters("r5"))


def test_three_hosts_serve_through_a_partition_and_go_down_clean(three_hosts):
    cluster = three_hosts
    progress = cluster.run("up", "--detach").stderr
    assert progress.count("copying the program") == 3
    assert all(f"{name} info: ready" in progress for name in ["head", "a", "b"])
    url = "http://10.77.0.1:8000"
    check_answer(url, "r5")
    pids = {name: node["pid"] for name, node in cluster.nodes().items()}

    ip("link set host2 nomaster")
    cluster.run("adapter upload", "r16", ADAPTERS / "llama/r16")
    check_answer(url, "r5")
    check_answer(url, "r16")
    wait_for(lambda: cluster.nodes()["a"]["state"] == "down", "the head to miss node a")

    ip("link set host2 master hub")
    wait_for(lambda: cluster.nodes()["a"]["state"] == "ready", "node a to return")
    assert "copying" not in cluster.run("up", "--detach").stderr
    assert {name: node["pid"] for name, node in cluster.nodes().items()} == pids

    cluster.run("drain", "b")
    check_answer(url, "r16")
    assert cluster.nodes()["a"]["adapter_bytes_fetched"] > 0
    cluster.down()
    assert cluster.processes() == []


def test_the_head_starts_a_standby_node_on_another_host(three_hosts):
    cluster = three_hosts
    *others, last = cluster.settings["nodes"]
    cluster.edit(nodes=[*others, last | {"standby": True}], autoscale={"min": 2, "max": 2}).up()
    wait_for(lambda: cluster.nodes()["b"]["state"] == "ready", "the standby node")
    cluster.run("drain", "a")
    check_answer(cluster.url, "r5")
    cluster.down()
    assert cluster.processes() == []


def test_the_doctor_reaches_each_host_and_its_ports(three_hosts):
    first, second, _ = three_hosts.settings["nodes"]
    three_hosts.edit(
        nodes=[first, second | {"port": 22}, worker("b", host="10.77.0.3", ssh="ssh://10.77.0.3:2222")]
    )
    lines = [line.split(maxsplit=2) for line in three_hosts.run("doctor", status=1).stdout.splitlines()]
    assert [line[0] for line in lines if line[1] == "ssh"] == ["ok", "ok", "failed"]
    assert [line for line in lines if line[1] == "ports"] == [
        ["ok", "ports", "http of node head: 10.77.0.1:8000 answers, and is free"],
        ["failed", "ports", "port of node a: 10.77.0.2:22 is in use"],
    ]
