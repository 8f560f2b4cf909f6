"""A cluster of two workers that takes a test adapter from a remote source."""

import contextlib

from harness import ADAPTERS, Cluster, check_answer, head, worker

FILES = {file.name: file.read_bytes() for file in (ADAPTERS / "llama/r5").iterdir()}


def check_served_by_both_workers(folder, source, **environment):
    environment = {"HOME": str(folder), "HF_HUB_OFFLINE": "0", **environment}
    cluster = Cluster(folder, environment, nodes=[head(), worker("a"), worker("b")], adapters={"far": source})
    with contextlib.closing(cluster):
        check_answer(cluster.up().url, "far", "r5")
        cluster.run("drain", "a" if cluster.nodes()["a"]["workers"][0]["completed"] else "b")
        check_answer(cluster.url, "far", "r5")
