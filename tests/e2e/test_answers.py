"""Answers through a real cluster equal those of transformers and PEFT."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import ADAPTERS, MODELS, adapters, check_answer, complete, head, wait_for, worker

RANKS = ["r1", "r5", "r16", "r200"]


@pytest.mark.parametrize("model", ["llama", "qwen2"])
def test_the_base_and_four_ranks_together(start_cluster, model):
    cluster = start_cluster(model=MODELS / model, adapters=adapters(*RANKS, model=model))
    names = ["base", *RANKS]

    def shared_a_step():
        """Long requests keep all five in the batch while the checked ones run."""
        with ThreadPoolExecutor(15) as pool:
            runs = [
                pool.submit(complete, cluster.url, n, [1], max_tokens=1000, ignore_eos=True) for n in names
            ]
            runs += [
                pool.submit(check_answer, cluster.url, name, model=model, case=case)
                for name in names
                for case in (0, 1)
            ]
        for done in runs:
            done.result()
        return cluster.workers()[0]["most_adapters_in_step"] == len(names)

    wait_for(shared_a_step, "a step with all five")
    node = cluster.nodes()["a"]
    assert node["workers"][0]["adapters_resident"] == len(RANKS)
    assert node["adapter_bytes_fetched"] >= node["host_cache"]["used_bytes"] / 4 > 0
    assert node["transport"]


def test_many_adapters_pass_through_a_pool_that_holds_10(start_cluster, tmp_path):
    count = int(os.environ.get("TROUPE_TEST_ADAPTERS", "200"))
    # Copies that differ in their config are different content, and give the answers of their originals.
    originals = {f"copy{number}": ["part_a", "part_b"][number % 2] for number in range(count)}
    for name, original in originals.items():
        config = shutil.copytree(ADAPTERS / "llama" / original, tmp_path / name) / "adapter_config.json"
        config.write_text(config.read_text().replace('"revision": null', f'"revision": "{name}"'))

    cluster = start_cluster(adapter_dirs=[tmp_path])
    check_answer(cluster.url, "copy0", "part_a")
    one_adapter = cluster.workers()[0]["pool"]["adapter_bytes"]
    cluster.edit(nodes=[head(), worker("a", pool=10 * one_adapter, host_cache=30 * one_adapter)]).up()

    with ThreadPoolExecutor(24) as pool:
        list(pool.map(lambda name: check_answer(cluster.url, name, originals[name], case=1), originals))

    (status,) = wait_for(lambda: [w for w in cluster.workers() if w["running"] + w["waiting"] == 0])
    memory = status["pool"]
    assert status["completed"] == status["adapter_misses"] == count
    assert memory["total_bytes"] == 10 * one_adapter
    assert memory["kv_bytes"] == 0
    assert 0 < memory["adapter_bytes"] == status["adapters_resident"] * one_adapter
    assert memory["free_bytes"] + memory["cached_bytes"] + memory["adapter_bytes"] == memory["total_bytes"]
