"""Under tensor parallel, each GPU of a node has a process. The emulator supplies GPUs and their faults."""

import os
import shutil
import signal
from contextlib import closing
from pathlib import Path

import harness
import pytest
from harness import (
    MODELS,
    PATIENCE,
    adapters,
    check_answer,
    head,
    in_foreground,
    processes_under,
    wait_for,
    worker,
)
from streams import check_unbroken, ready, stream

EMULATED_MODULE = harness.PROGRAM.parent.parent / "emulated/lib/libtroupe_cuda.so"
BREAKS_THE_GPU = signal.SIGUSR2


@pytest.fixture(scope="module")
def emulated_program(tmp_path_factory):
    if not EMULATED_MODULE.exists():
        pytest.skip("this build has no emulator")
    folder = tmp_path_factory.mktemp("emulated")
    (folder / "bin").mkdir()
    (folder / "lib").symlink_to(EMULATED_MODULE.parent)
    return Path(shutil.copy(harness.PROGRAM, folder / "bin"))


@pytest.fixture(autouse=True)
def four_gpus(emulated_program, monkeypatch):
    monkeypatch.setattr(harness, "PROGRAM", emulated_program)
    monkeypatch.setenv("TROUPE_EMULATED_GPUS", "4")


def gpus(*numbers):
    return [f"cuda:{number}" for number in numbers]


def device_processes(folder):
    """Their ids by name, such as "a/0"."""
    found = {}
    for pid in processes_under(folder):
        try:
            words = Path(f"/proc/{pid}/cmdline").read_text().split("\0")
        except OSError:
            continue
        if words[2:3] == ["device"]:
            found[words[4]] = pid
    return found


def survives(cluster, fault, length=24):
    """Calls `fault` early in a stream, which must go on unharmed."""
    tokens = stream(cluster.url, "r5", length, seed=1)
    received = [next(tokens)]
    fault()
    received += tokens
    check_unbroken(cluster.url, "r5", length, received)


def all_progress(cluster):
    return all(each["progressing"] for each in cluster.workers())


def test_a_node_with_two_groups_is_still_one_node(start_cluster):
    node = worker("a", devices="auto", host_cache="64MiB")
    cluster = start_cluster(tensor_parallel=2, nodes=[head(), node], adapters=adapters("r5"))
    processes = device_processes(cluster.folder)
    assert sorted(processes) == ["a/0", "a/1", "a/2", "a/3"]
    check_answer(cluster.url, "r5")

    nodes = cluster.nodes()
    assert list(nodes) == ["head", "a"]
    seats = [(each["device"], each["group"], each["shard"]) for each in nodes["a"]["workers"]]
    assert seats == [("cuda:0", "a:0", 0), ("cuda:1", "a:0", 1), ("cuda:2", "a:2", 0), ("cuda:3", "a:2", 1)]
    assert nodes["a"]["host_cache"]["total_bytes"] == 64 << 20
    assert [each["name"] for each in nodes["a"]["host_cache"]["adapters"]] == ["r5"]
    assert (cluster.state_dir / "logs/a.log").read_text().count("has formed") == 2
    assert "there is no node" in cluster.run("drain", "a/1", status=1).stderr
    cluster.up()
    assert device_processes(cluster.folder) == processes

    os.kill(nodes["a"]["pid"], signal.SIGKILL)
    wait_for(lambda: cluster.log.count("has formed") == 4 and ready(cluster, "a"), "the node's return")
    assert not set(processes.values()) & set(cluster.processes())

    # With nobody to take it, the request finishes where it runs.
    tokens = stream(cluster.url, "r5", 24, seed=1)
    received = [next(tokens)]
    cluster.run("drain", "a")
    assert len([*received, *tokens]) == 24
    assert device_processes(cluster.folder) == {}
    assert {name: node["state"] for name, node in cluster.nodes().items()} == {
        "head": "ready",
        "a": "drained",
    }


@pytest.mark.parametrize("shard", [0, 1])
def test_a_shard_whose_gpu_faults_is_restarted_alone(start_cluster, shard):
    node = worker("a", devices=gpus(0, 1, 2, 3))
    cluster = start_cluster(tensor_parallel=2, nodes=[node], adapters=adapters("r5"))
    before = device_processes(cluster.folder)
    victims = []

    def break_the_busy_group():
        leader = next(slot for slot, each in enumerate(cluster.workers()) if each["running"])
        victims.append(f"a/{leader + shard}")
        os.kill(before[victims[0]], BREAKS_THE_GPU)

    survives(cluster, break_the_busy_group, length=100)
    assert "resumes after" in cluster.log
    wait_for(lambda: cluster.log.count("has formed") == 3 and all_progress(cluster), "the group's return")
    assert "is lost: CUDA failed" in cluster.log
    after = device_processes(cluster.folder)
    assert [name for name in before if after[name] != before[name]] == victims


def test_a_device_that_cannot_start_fails_its_node(make_cluster):
    cluster = make_cluster(tensor_parallel=2, nodes=[worker("a", devices=gpus(0, 1), pool="8GiB")])
    assert "doesn't fit" in cluster.run("up", "--detach", status=1).stderr
    assert cluster.processes() == []


def test_serve_finishes_its_requests_and_leaves_no_process(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setenv("TROUPE_EMULATED_GPUS", "2")
    with in_foreground(
        "serve", MODELS / "llama", "--tp", 2, "--served-model-name", "base", "--port", 0, log=tmp_path / "log"
    ) as serve:
        url = serve.stdout.readline().strip()
        assert url, (tmp_path / "log").read_text()
        assert len(device_processes(tmp_path)) == 2
        check_answer(url, "base")
        tokens = stream(url, "base", 24, seed=1)
        received = [next(tokens)]
        for pid in [serve.pid, *device_processes(tmp_path).values()]:
            os.kill(pid, signal.SIGTERM)
        assert len([*received, *tokens]) == 24
        assert serve.wait(PATIENCE) == 0
    assert processes_under(tmp_path) == []


def test_autoscaling_starts_and_stops_all_of_a_node(start_cluster):
    nodes = [worker("a", devices=gpus(0, 1)), worker("b", devices=gpus(2, 3), standby=True)]
    rules = {"min": 1, "max": 2, "queue_delay": "20ms", "up_after": "200ms", "down_after": "1s"}
    cluster = start_cluster(tensor_parallel=2, max_running=1, nodes=nodes, autoscale=rules)
    with closing(stream(cluster.url, "base", 100, n=8)) as queue:
        next(queue)
        wait_for(lambda: "b/1" in device_processes(cluster.folder), "the standby node")
    wait_for(lambda: "draining node b" in cluster.log, "the standby node to be spare")
    wait_for(lambda: sorted(device_processes(cluster.folder)) == ["a/0", "a/1"], "its processes to end")
    check_answer(cluster.url, "base")
