"""Quantised checkpoints and the FP8 cache, as their users meet them."""

import contextlib
import json
import shutil
from statistics import fmean

import pytest
from harness import (
    ADAPTERS,
    DEVICE,
    MODELS,
    adapters,
    answers,
    check_answer,
    complete,
    head,
    in_foreground,
    open_url,
    run,
    worker,
)

FP8 = "llama_modelopt_fp8"
PAGE_TOKENS = 16


@pytest.fixture
def serve(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    with contextlib.ExitStack() as stack:

        def start(model, *flags):
            flags = (*flags, "--device", DEVICE, "--port", 0, "--pool", "32MiB")
            process = stack.enter_context(
                in_foreground("serve", MODELS / model, *flags, log=tmp_path / "log", cwd=tmp_path)
            )
            url = process.stdout.readline().strip()
            assert url, (tmp_path / "log").read_text()
            return url

        yield start


def planned(cluster):
    return json.loads(cluster.run("plan", "--json").stdout)["devices"]


def check_near_peft(url):
    """FP8 has four bits fewer than bf16. An error no larger than bf16's means that it wasn't used."""
    expected = answers(FP8)["r5"]
    sample = expected["cases"][0]
    scores = complete(url, "r5", sample["prompt"], max_tokens=0, echo=True)["logprobs"]["token_logprobs"]
    error = fmean(
        abs(ours - theirs) for ours, theirs in zip(scores[1:], sample["prompt_logprobs"], strict=True)
    )
    assert expected["noise"] < error < 16 * expected["noise"]

    # Decoding reads the cache by other code than a prompt does.
    choice = complete(url, "r5", sample["prompt"], ignore_eos=True)
    again = complete(url, "r5", sample["prompt"] + choice["token_ids"], max_tokens=0, echo=True)
    assert choice["logprobs"]["token_logprobs"] == pytest.approx(
        again["logprobs"]["token_logprobs"][len(sample["prompt"]) :], abs=expected["tolerance"]
    )


@pytest.mark.parametrize("shards", [1, 2])
def test_an_fp8_cache_holds_twice_the_tokens_and_answers_near_peft(make_cluster, shards):
    nodes = [head(), *(worker(f"s{index}") for index in range(shards))]
    cluster = make_cluster(model=MODELS / FP8, tensor_parallel=shards, nodes=nodes, adapters=adapters("r5"))
    plain = planned(cluster)
    packed = planned(cluster.edit(kv_cache="fp8"))
    assert [each["tokens"] for each in packed] == [2 * each["tokens"] for each in plain]
    assert [each["pool_bytes"] for each in packed] == [each["pool_bytes"] for each in plain]
    check_near_peft(cluster.up().url)


def test_vllms_flag_chooses_the_fp8_cache(serve, make_cluster):
    url = serve(FP8, "--kv-cache-dtype", "fp8", "--lora-modules", f"r5={ADAPTERS / 'llama/r5'}")
    check_near_peft(url)
    with open_url(f"{url}/v1/status") as reply:
        (pool,) = (each["pool"] for node in json.load(reply)["nodes"] for each in node["workers"])
    (plain,) = planned(make_cluster(model=MODELS / FP8))
    assert pool["total_bytes"] // pool["page_bytes"] * PAGE_TOKENS == 2 * plain["tokens"]


@pytest.mark.parametrize("key", ["kv_cache", "quantization"])
def test_plan_refuses_an_unknown_format_by_name(make_cluster, key):
    message = make_cluster(**{key: "fp5"}).run("plan", status=1).stderr
    assert "fp5" in message


def test_gpt_oss_in_mxfp4_answers_as_peft(serve):
    names = ["all_linear", "fused"]
    url = serve(
        "gpt_oss_mxfp4", "--lora-modules", *(f"{name}={ADAPTERS / 'gpt_oss' / name}" for name in names)
    )
    for name in names:
        check_answer(url, name, model="gpt_oss_mxfp4")


@pytest.mark.parametrize(
    "base, model, flags, warning",
    [
        ("acme/llama-bnb-4bit", "llama", [], "is in nf4, but the model is served in bf16"),
        ("acme/llama", "llama_awq", [], "is in bf16, but the model is served in int4"),
        ("acme/llama", "llama", ["--quantization", "nf4"], "is in bf16, but the model is served in nf4"),
        ("acme/llama", "llama", [], None),
        ("acme/llama-bnb-4bit", "llama", ["--quantization", "nf4"], None),
        ("acme/llama-bnb-4bit", "llama_nf4", [], None),
        ("acme/Llama-AWQ", "llama_awq", [], None),
        ("acme/Llama-FP8", FP8, [], None),
    ],
)
def test_adapter_check_warns_of_another_precision(tmp_path, base, model, flags, warning):
    file = shutil.copytree(ADAPTERS / "llama/r5", tmp_path / "adapter") / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"base_model_name_or_path": base}))
    result = run("adapter", "check", file.parent, "--model", MODELS / model, *flags)
    output = result.stdout + result.stderr
    assert warning in output if warning else "precision" not in output


def test_hf_quant_config_alone_tells_the_format(make_cluster, tmp_path):
    model = shutil.copytree(MODELS / FP8, tmp_path / "model")
    assert "quantization_config" not in json.loads((model / "config.json").read_text())
    cluster = make_cluster(model=model, adapters=adapters("r5"))
    (packed,) = planned(cluster)
    # The file's kv_cache_quant_algo offers scales, and leaves the choice of the cache to the user.
    check_answer(cluster.up().url, "r5", model=FP8)
    cluster.down()

    file = model / "hf_quant_config.json"
    file.write_text(json.dumps({"quantization": {"quant_algo": "FP5"}}))
    message = cluster.run("plan", status=1).stderr
    assert file.name in message and "FP5" in message
    file.unlink()
    assert planned(cluster)[0]["weight_bytes"] > packed["weight_bytes"]
