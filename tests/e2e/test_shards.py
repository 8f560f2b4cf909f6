"""Tensor parallel, with each shard in a process of its own."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import ADAPTERS, MODELS, ROOT, adapters, answers, check_answer, head, wait_for, worker
from streams import interrupt_streams, ready

FAMILIES = sorted(
    path.stem for path in (ROOT / "tests/data/answers").glob("*.json") if (MODELS / path.stem).is_dir()
)


def is_quantised(model):
    return model.endswith("nf4") or "adapters" in answers(model)["base"]


@pytest.mark.parametrize(
    "model, shards",
    [(model, shards) for model in FAMILIES for shards in ([2] if is_quantised(model) else [2, 4])],
)
def test_shards_equal_peft(start_cluster, model, shards):
    owner = answers(model)["base"].get("adapters", model)
    names = [name for name in answers(model) if (ADAPTERS / owner / name).is_dir()]
    cluster = start_cluster(
        model=str(MODELS / model),
        tensor_parallel=shards,
        nodes=[worker(f"s{index}") for index in range(shards)],
        adapters=adapters(*names, model=owner),
    )
    with ThreadPoolExecutor(len(names) + 1) as pool:
        list(pool.map(lambda name: check_answer(cluster.url, name, model=model), ["base", *names]))

    nodes = cluster.nodes().values()
    assert len({node["pid"] for node in nodes}) == shards
    assert all(node["workers"][0]["weight_bytes"] > 0 for node in nodes)
    assert all(node["adapter_bytes_fetched"] > 0 for node in nodes if names and node["name"] != "s0")


def test_a_lost_shard_loses_no_token_and_its_group_forms_again(start_cluster):
    nodes = [head(), *map(worker, "abcd")]
    cluster = start_cluster(tensor_parallel=2, nodes=nodes, adapters=adapters("r5"))
    pids = {name: node["pid"] for name, node in cluster.nodes().items()}

    interrupt_streams(cluster.url, lambda: os.kill(pids["b"], signal.SIGKILL), length=300)
    assert "resumes after" in cluster.log
    assert "shard 1" in cluster.log
    wait_for(lambda: ready(cluster, "b") and cluster.log.count("has formed") == 3, "the group's return")
    assert cluster.nodes()["a"]["pid"] == pids["a"]

    # Draining a follower moves its group's requests to the group that has formed again.
    interrupt_streams(cluster.url, lambda: cluster.run("drain", "d"), length=300)
    check_answer(cluster.url, "r5")
    assert cluster.nodes()["a"]["workers"][0]["completed"] > 0


def test_a_frozen_shard_loses_no_token_and_rejoins(start_cluster):
    nodes = [head(), *map(worker, "abcd")]
    cluster = start_cluster(tensor_parallel=2, nodes=nodes, adapters=adapters("r5"), peer_timeout="3s")
    victim = cluster.nodes()["b"]["pid"]
    try:
        interrupt_streams(cluster.url, lambda: os.kill(victim, signal.SIGSTOP), length=300)
    finally:
        os.kill(victim, signal.SIGCONT)
    assert "resumes after" in cluster.log
    wait_for(lambda: ready(cluster, "b") and cluster.log.count("has formed") >= 3, "the group's return")
    assert cluster.nodes()["b"]["pid"] == victim
