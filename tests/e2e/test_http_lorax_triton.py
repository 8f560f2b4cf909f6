"""LoRAX's dialect through the real `lorax-client`, and Triton's through curl."""

import asyncio
import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import lorax
import pytest
from harness import ADAPTERS, PATIENCE, adapters, answers
from http_tools import case, copy_adapter, curl, events, frozen, get, post, raw_post
from lorax.types import MergedAdapters

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:lorax")
R5 = case("r5")


@pytest.fixture(scope="module")
def cluster(start_module_cluster, tmp_path_factory):
    hub_cache = tmp_path_factory.mktemp("hub")
    repository, commit = hub_cache / "models--acme--tuned", "0" * 40
    copy_adapter("r16", repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    return start_module_cluster(
        name="vllm_model",
        adapters=adapters("r5"),
        adapter_dirs=[ADAPTERS / "llama"],
        env={"HF_HUB_CACHE": str(hub_cache)},
    )


@pytest.fixture(scope="module")
def client(cluster):
    return lorax.Client(cluster.url, timeout=PATIENCE)


@pytest.mark.parametrize(
    "reference, adapter",
    [
        ("base", {}),
        ("r5", {"adapter_id": "r5"}),
        ("r1", {"adapter_id": "r1", "adapter_source": "local"}),
        ("dora", {"adapter_id": str(ADAPTERS / "llama/dora"), "adapter_source": "hub"}),
        ("r16", {"adapter_id": "acme/tuned"}),
    ],
    ids=["base", "registered", "local", "absolute", "hub"],
)
def test_lorax_loads_an_adapter_on_first_use(client, reference, adapter):
    reply = client.generate(case(reference)["text"], max_new_tokens=8, **adapter)
    assert reply.generated_text == case(reference)["completion"]


def test_lorax_details(client):
    options = {"decoder_input_details": True, "return_k_alternatives": 2, "return_full_text": True}
    reply = client.generate(R5["text"], "r5", max_new_tokens=8, **options)
    details = reply.details
    assert reply.generated_text == R5["text"] + R5["completion"]
    assert (details.finish_reason, details.prompt_tokens, details.generated_tokens) == ("length", 53, 8)
    tokens = details.prefill + details.tokens
    assert [token.id for token in tokens] == R5["prompt"] + R5["tokens"]
    expected = [None, *R5["prompt_logprobs"], *R5["logprobs"]]
    assert [token.logprob for token in tokens] == pytest.approx(expected, abs=answers()["r5"]["tolerance"])
    assert [len(token.alternative_tokens) for token in details.tokens] == [2] * 8
    assert client.generate(R5["text"], max_new_tokens=1, truncate=5).details.prompt_tokens == 5


def test_lorax_streams_up_to_and_including_a_stop(client):
    *_, last = stream = list(
        client.generate_stream(R5["text"], "r5", stop_sequences=[R5["completion"][5:12]])
    )
    assert "".join(event.token.text for event in stream) == last.generated_text == R5["completion"][:12]
    assert last.details.finish_reason == "stop_sequence"
    assert all(event.details is None for event in stream[:-1])


def test_lorax_async_client(cluster):
    async def stream():
        client = lorax.AsyncClient(cluster.url, timeout=PATIENCE)
        return [event.token.id async for event in client.generate_stream(R5["text"], "r5", max_new_tokens=8)]

    assert asyncio.run(stream()) == R5["tokens"]


def test_lorax_reports_the_seed_that_repeats_a_sample(client):
    first = client.generate("The", do_sample=True, max_new_tokens=8)
    again = client.generate("The", do_sample=True, max_new_tokens=8, seed=first.details.seed)
    assert again.generated_text == first.generated_text
    assert client.generate("The", max_new_tokens=1).details.seed is None


@pytest.mark.parametrize("name", ["blend_linear", "blend_ties_frequency"])
def test_lorax_merged_adapters_equal_pefts(client, name):
    blend = answers()[name]["blend"]
    merged = MergedAdapters(
        ids=list(blend["weights"]),
        weights=list(blend["weights"].values()),
        merge_strategy=blend["strategy"],
        density=blend["density"],
        majority_sign_method=blend["majority_sign"],
    )
    reply = client.generate(case(name)["text"], merged_adapters=merged, max_new_tokens=8)
    assert reply.generated_text == case(name)["completion"]


@pytest.mark.parametrize(
    "field, value",
    [
        ("typical_p", 0.5),
        ("watermark", True),
        ("api_token", "secret"),
        ("adapter_source", "pbase"),
        ("max_new_tokens", 5000),
        ("response_format", {"type": "json_object", "schema": {"uniqueItems": True}}),
    ],
)
def test_lorax_names_what_it_refuses(client, field, value):
    with pytest.raises(lorax.errors.ValidationError, match=field):
        client.generate("The", **{field: value})


def test_lorax_plain_routes(cluster, client):
    body = {"inputs": R5["text"], "parameters": {"adapter_id": "r5", "max_new_tokens": 8}}
    assert post(cluster, "/generate", body).json() == {"generated_text": R5["completion"]}
    assert events(post(cluster, "/generate_stream", body).text)[-1]["generated_text"] == R5["completion"]
    assert get(cluster, "/info").json()["model_id"] == "vllm_model"
    reply = post(cluster, "/generate", {"inputs": 5})
    assert (reply.status_code, reply.json()["error_type"]) == (422, "validation")
    with pytest.raises(lorax.errors.NotFoundError, match="missing"):
        client.generate("The", "missing")


def test_a_waiting_client_hears_from_the_server(cluster):
    body = {"inputs": R5["text"], "parameters": {"adapter_id": "r5", "max_new_tokens": 8}}
    with frozen(cluster, "a"):
        stream = post(cluster, "/generate_stream", body, stream=True).iter_content(None)
        whole = post(cluster, "/generate", body, stream=True, headers={"User-Agent": "curl/8"}).iter_content(
            None
        )
        assert (next(stream), next(whole)) == (b": keep-alive\n\n", b" ")
    assert events(b"".join(stream).decode())[-1]["generated_text"] == R5["completion"]
    assert json.loads(b"".join(whole)) == {"generated_text": R5["completion"]}


def test_lorax_raises_a_failure_that_comes_after_a_long_wait(start_cluster):
    cluster = start_cluster(peer_timeout="600s", grace="0s")
    front = cluster.nodes()["head"]["pid"]
    with ThreadPoolExecutor() as pool, frozen(cluster, "a"):
        reply = pool.submit(lorax.Client(cluster.url, timeout=PATIENCE).generate, "The")
        with raw_post(cluster, "/generate", {"inputs": "The"}, agent="python-requests/2") as witness:
            assert witness.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
        os.kill(front, signal.SIGTERM)
        with pytest.raises(lorax.errors.UnknownError, match="stop"):
            reply.result()


def triton(cluster, route, body):
    """As Triton's documentation calls it: with no Content-Type for JSON."""
    return curl("-X", "POST", f"{cluster.url}/v2/models/{route}", "-d", json.dumps(body))


def test_triton_generate(cluster):
    base = case("base")
    body = {"text_input": base["text"], "parameters": {"stream": False, "temperature": 0, "max_tokens": 8}}
    expected = {
        "model_name": "vllm_model",
        "model_version": "1",
        "text_output": base["text"] + base["completion"],
    }
    assert json.loads(triton(cluster, "vllm_model/generate", body)) == expected
    assert json.loads(triton(cluster, "vllm_model/versions/1/generate", body)) == expected
    assert events(triton(cluster, "vllm_model/generate_stream", body)) == [expected]
    for route in ("health/ready", "health/live", "models/vllm_model/ready"):
        assert curl("-w", "%{http_code}", f"{cluster.url}/v2/{route}") == "200"


def test_triton_streams_an_adapter(cluster):
    parameters = {"stream": True, "temperature": 0, "max_tokens": 8, "lora_name": "r5"}
    stream = events(
        triton(cluster, "vllm_model/generate_stream", {"text_input": R5["text"], "parameters": parameters})
    )
    assert "".join(event["text_output"] for event in stream) == R5["completion"]


def test_triton_takes_its_parameters_as_text(cluster):
    sampling = json.dumps({"temperature": "0", "max_tokens": "8", "lora_name": "r5", "n": 2})
    body = {"text_input": R5["text"], "sampling_parameters": sampling, "exclude_input_in_output": True}
    assert json.loads(triton(cluster, "vllm_model/generate", body))["text_output"] == [R5["completion"]] * 2


@pytest.mark.parametrize(
    "field, value",
    [
        ("lora_name", "missing"),
        ("temperature", "warm"),
        ("sampling_parameters", "{"),
        ("stream", True),
        ("beams", 2),
    ],
)
def test_triton_names_what_it_refuses(cluster, field, value):
    reply = post(
        cluster, "/v2/models/vllm_model/generate", {"text_input": "The", "parameters": {field: value}}
    )
    assert reply.status_code == 400
    assert field in reply.json()["error"]


@pytest.mark.parametrize("model", ["missing", "vllm_model/versions/2"])
def test_triton_never_answers_for_an_unknown_model(cluster, model):
    assert post(cluster, f"/v2/models/{model}/generate", {"text_input": "The"}).status_code == 404
