"""The memory plan, and what it refuses before any weight is read."""

import json

import pytest
from harness import MODELS, head, worker

GIB = 1 << 30
LLAMA_70B = {
    "model_type": "llama",
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
}
PARAMETERS = 70_553_706_496


@pytest.fixture
def big(make_cluster, tmp_path):
    """A cluster whose model has a config and no weights."""
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_70B))
    return make_cluster(model=tmp_path, nodes=None)


def planned(cluster, *flags):
    return json.loads(cluster.run("plan", "--json", *flags).stdout)["devices"]


def test_qwen3_next_80b_has_room_for_its_experts_and_states(make_cluster, tmp_path):
    config = {
        "model_type": "qwen3_next",
        "hidden_size": 2048,
        "num_hidden_layers": 48,
        "num_attention_heads": 16,
    }
    (tmp_path / "config.json").write_text(json.dumps(config | {"vocab_size": 151936}))
    cluster = make_cluster(model=tmp_path, nodes=None, tensor_parallel=4)
    shards = planned(cluster, "--gpu-memory", "80GiB")
    assert sum(shard["weight_bytes"] for shard in shards) == pytest.approx(2 * 79.7e9, rel=0.01)
    # 36 layers, each with 32 matrices and three inputs of its convolution, in fp32.
    state = 36 * (32 * 128 * 128 + 3 * 8192) * 4
    assert sum(shard["state_bytes"] for shard in shards) == pytest.approx(state, rel=0.02)
    assert "recurrent state" in cluster.run("plan", "--gpu-memory", "80GiB").stdout


def test_70b_on_80_gib_cards(big):
    refusal = big.run("plan", "--gpu-memory", "80GiB", status=1).stderr
    assert "doesn't fit" in refusal and "`quantization: nf4`" in refusal and "`tensor_parallel: 2`" in refusal

    shards = planned(big.edit(tensor_parallel=4), "--gpu-memory", "80GiB")
    assert [(shard["device"], shard["shard"]) for shard in shards] == [(f"cuda:{n}", n) for n in range(4)]
    assert sum(shard["weight_bytes"] for shard in shards) == pytest.approx(2 * PARAMETERS, rel=0.01)
    # A token's keys and values, in bf16, for two of the eight heads.
    assert shards[0]["pool_bytes"] == shards[0]["tokens"] * 80 * 2 * 2 * 128 * 2

    (card,) = planned(big.edit(tensor_parallel=1, quantization="nf4"), "--gpu-memory", "80GiB")
    assert card["weight_bytes"] < 42 * GIB < 76 * GIB < card["total_bytes"] <= 80 * GIB
    assert str(card["tokens"]) in big.run("plan", "--gpu-memory", "80GiB").stdout


@pytest.mark.parametrize(
    "settings, cause",
    [
        ({"tensor_parallel": 3}, "3"),
        ({"tensor_parallel": 2, "nodes": [worker("a")]}, "a multiple of 2, and the nodes have 1"),
        ({"quantization": "hqq"}, '"hqq": use nf4, fp8 or none'),
        ({"quantization": "awq"}, "the model is not stored in awq"),
        ({"kv_cache": "int8"}, "'int8' is not one of bf16, fp8"),
        ({"nodes": [worker("a", devices=["cuda:99"])]}, "node a: cannot use cuda:99"),
        ({"nodes": [worker("a", pool="100TiB")]}, "doesn't fit"),
    ],
)
def test_up_refuses_before_it_looks_for_weights(big, settings, cause):
    message = big.edit(**settings).run("up", "--detach", status=1).stderr.splitlines()[-1]
    assert cause in message and "safetensors" not in message
    assert not (big.state_dir / "nodes").exists()


@pytest.mark.parametrize("settings", [{}, {"quantization": "nf4"}, {"tensor_parallel": 2}])
def test_status_shows_what_was_planned(start_cluster, settings):
    cluster = start_cluster(model=MODELS / "qwen2", nodes=[head(), worker("a"), worker("b")], **settings)
    for plan, live in zip(planned(cluster), cluster.workers(), strict=True):
        for part in ["shard", "weight_bytes", "workspace_bytes", "graph_bytes"]:
            assert live[part] == plan[part]
        assert live["pool"]["total_bytes"] == plan["pool_bytes"]
