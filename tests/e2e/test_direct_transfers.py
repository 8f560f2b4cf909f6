"""Adapters that go from a peer straight into a pool. The CPU's pool takes the way that a GPU's does."""

import json

import pytest
from harness import DEVICE, adapters, answers, head, open_url, wait_for, worker

NAMES = ["r200", "dora", "alora", "own_head", "grown_tokens"]


def ask_every_worker(cluster, name):
    sample = answers()[name]["cases"][0]
    body = {"model": name, "prompt": sample["prompt"], "max_tokens": len(sample["tokens"]), "n": 48}
    with open_url(f"{cluster.url}/v1/completions", body | {"temperature": 0, "logprobs": 0}) as reply:
        assert reply.status == 200, reply.read()
        choices = json.load(reply)["choices"]
    assert len(choices) == 48
    for choice in choices:
        scores = choice["logprobs"]["token_logprobs"]
        assert scores == pytest.approx(sample["logprobs"], abs=answers()[name]["tolerance"])


def test_adapters_land_in_the_pool_and_reach_the_cache_from_there(start_cluster):
    cluster = start_cluster(
        nodes=[head(), worker("a"), worker("b"), worker("c")],
        max_running=2,
        adapters=adapters(*NAMES),
        env={"TROUPE_DIRECT_TRANSFERS": "1"},
    )
    for name in NAMES:
        ask_every_worker(cluster, name)

    def caches():
        return [cluster.nodes()[name]["host_cache"] for name in "abc"]

    wait_for(lambda: all(len(cache["adapters"]) == len(NAMES) for cache in caches()), "full caches")
    assert sum(cache["failed_fetches"] for cache in caches()) == 0
    direct = sum(cache["direct_fetches"] for cache in caches())
    if DEVICE != "cpu" and direct == 0:
        pytest.skip("this build of UCX can't write to the GPU")
    assert direct >= len(NAMES)
