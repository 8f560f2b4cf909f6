"""Classifiers, reward models and embeddings over HTTP."""

import json
import math
import shutil

import pytest
from harness import MODELS, ROOT
from http_tools import openai_client, post

DATA = ROOT / "tests/data"
RECORDED = json.loads((DATA / "trainers/outputs/llama.json").read_text())
POOLED = RECORDED["pooled"]
PADDING = 0


@pytest.fixture(scope="module")
def cluster(start_module_cluster, tmp_path_factory):
    model = shutil.copytree(MODELS / "llama", tmp_path_factory.mktemp("model") / "llama")
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"pad_token_id": PADDING}))
    adapters = {name: DATA / each["adapter"] for name, each in POOLED.items() if each["adapter"]}
    return start_module_cluster(model=model, adapters=adapters)


def classify(cluster, model, **fields):
    reply = post(cluster, "/classify", {"model": model, **fields})
    assert reply.status_code == 200, reply.text
    return reply.json()


def near(name, values):
    return pytest.approx(values, abs=POOLED[name]["tolerance"])


@pytest.mark.parametrize("name", ["classes", "reward"])
def test_class_scores_equal_pefts(cluster, name):
    padded = [[*prompt, PADDING, PADDING] for prompt in RECORDED["prompts"]]
    for given in (RECORDED["prompts"], RECORDED["texts"], padded):
        reply = classify(cluster, name, input=given, use_activation=False)
        assert [each["probs"] for each in reply["data"]] == [
            near(name, each) for each in POOLED[name]["values"]
        ]
        assert reply["usage"]["prompt_tokens"] == sum(map(len, RECORDED["prompts"]))

    scores = reply["data"][0]["probs"]
    weights = [math.exp(score) for score in scores]
    total = sum(weights) + (len(scores) == 1)  # a single score goes through the sigmoid
    assert classify(cluster, name, input=RECORDED["texts"][0])["data"] == [
        {
            "index": 0,
            "label": f"LABEL_{scores.index(max(scores))}",
            "num_classes": len(scores),
            "probs": pytest.approx([weight / total for weight in weights], abs=0.02),
        }
    ]


def test_a_batch_file_may_classify(cluster, tmp_path):
    body = {"model": "classes", "input": RECORDED["texts"], "use_activation": False}
    (tmp_path / "in").write_text(json.dumps({"custom_id": "a", "url": "/classify", "body": body}))
    cluster.run("batch", tmp_path / "in", "--output", tmp_path / "out")
    data = json.loads((tmp_path / "out").read_text())["response"]["body"]["data"]
    assert [each["probs"] for each in data] == [near("classes", each) for each in POOLED["classes"]["values"]]


def repeat_the_score_head(file, times):
    saved = file.read_bytes()
    start = 8 + int.from_bytes(saved[:8], "little")
    header, data = json.loads(saved[8:start]), b""
    header.pop("__metadata__", None)
    for name, tensor in header.items():
        first, end = tensor["data_offsets"]
        copies = times if name.endswith("score.weight") else 1
        tensor["shape"][0] *= copies
        tensor["data_offsets"] = [len(data), len(data) + (end - first) * copies]
        data += saved[start + first : start + end] * copies
    text = json.dumps(header).encode()
    file.write_bytes(len(text).to_bytes(8, "little") + text + data)


def test_a_batch_with_more_scores_than_one_message_takes_is_answered_whole(cluster, tmp_path):
    folder = shutil.copytree(DATA / POOLED["reward"]["adapter"], tmp_path / "wide")
    repeat_the_score_head(folder / "adapter_model.safetensors", 4096)
    cluster.run("adapter add", "wide", folder)
    inputs = [[5 + index] for index in range(64)]
    wide, narrow = (
        classify(cluster, name, input=inputs, use_activation=False)["data"] for name in ("wide", "reward")
    )
    for many, one in zip(wide, narrow, strict=True):
        assert many["num_classes"] == 4096
        assert [min(many["probs"]), max(many["probs"])] == near("reward", one["probs"] * 2)


def test_a_conversation_is_judged_as_it_stands(cluster):
    messages = [{"role": "user", "content": "the stage"}, {"role": "assistant", "content": "the mask"}]
    ids = post(cluster, "/tokenize", {"messages": messages, "add_generation_prompt": False}).json()["tokens"]
    by_ids = classify(cluster, "reward", input=ids, use_activation=False)["data"][0]["probs"]
    assert classify(cluster, "reward", messages=messages, use_activation=False)["data"][0]["probs"] == near(
        "reward", by_ids
    )


@pytest.mark.parametrize("name", ["base", "r16", "norms", "features"])
def test_embeddings_equal_pefts(cluster, name):
    create = openai_client(cluster).embeddings.create  # which asks for base64
    plain = create(model=name, input=RECORDED["texts"], extra_body={"use_activation": False})
    assert [each.embedding for each in plain.data] == [near(name, each) for each in POOLED[name]["values"]]

    for size in (64, 16):
        kept = plain.data[1].embedding[:size]
        (short,) = create(
            model=name, input=RECORDED["prompts"][1], encoding_format="float", dimensions=size
        ).data
        assert short.embedding == pytest.approx([value / math.hypot(*kept) for value in kept], abs=0.01)


@pytest.mark.parametrize(
    ("path", "body", "field", "words"),
    [
        ("/classify", {"model": "base", "input": "a"}, "model", "no score head"),
        ("/classify", {"model": "r16", "input": "a"}, "model", "no score head"),
        ("/classify", {"model": "reward"}, "input", "is needed"),
        ("/classify", {"model": "reward", "input": "a", "temperature": 1}, "temperature", "not a field"),
        ("/v1/completions", {"model": "reward", "prompt": "a"}, "model", "use /classify"),
        ("/v1/embeddings", {"input": "a", "dimensions": 65}, "dimensions", "at most 64"),
        ("/v1/embeddings", {"input": [5] * 2049}, "prompt", "2048"),
    ],
)
def test_what_cannot_be_given_is_refused_by_name(cluster, path, body, field, words):
    reply = post(cluster, path, body)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, field)
    assert words in reply.json()["error"]["message"]


def test_a_classifier_without_its_head_is_refused(cluster, tmp_path):
    folder = shutil.copytree(DATA / "adapters/llama/r5", tmp_path / "headless")
    config = json.loads((folder / "adapter_config.json").read_text())
    (folder / "adapter_config.json").write_text(json.dumps(config | {"task_type": "SEQ_CLS"}))
    assert "score.weight" in cluster.run("adapter add", "headless", folder, status=1).stderr
