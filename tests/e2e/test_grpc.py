"""Triton's gRPC, through Triton's own client."""

import asyncio
import collections
import contextlib
import json
import queue
import signal
import socket
import subprocess

import grpc
import numpy as np
import pytest
import tritonclient.grpc as triton
import tritonclient.grpc.aio as aio
from harness import ADAPTERS, DEVICE, MODELS, PATIENCE, adapters, free_port, in_foreground, wait_for
from http_tools import case, frozen, get
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException

TEXT = case("r5")["text"]
OPS, ACME = {"authorization": "Bearer ops-key"}, {"x-api-key": "acme-key"}


@pytest.fixture(scope="module")
def cluster(start_module_cluster):
    tenants = {
        "ops": {"key": "ops-key"},
        "acme": {"key": "acme-key", "adapters": ["r5"]},
        "slow": {"key": "slow-key", "requests_per_minute": 1},
    }
    settings = {"grpc": f"127.0.0.1:{free_port()}", "limits": {"body": "1MiB"}, "tenants": tenants}
    return start_module_cluster(adapters=adapters("r5", "r16"), **settings)


@pytest.fixture
def client(cluster):
    with triton.InferenceServerClient(cluster.settings["grpc"]) as client:
        yield client


def tensor(name, *values):
    kind, numpy_type = ("BOOL", bool) if isinstance(values[0], bool) else ("BYTES", object)
    return triton.InferInput(name, [len(values)], kind).set_data_from_numpy(np.array(values, numpy_type))


def request(lora_name, request_id="", model="base", stream=False, text=None, more=(), **settings):
    """Like Triton's sample, it sends numbers as strings, and each setting in two places."""
    settings = {"temperature": "0", "top_p": "0.95", "max_tokens": "8", "lora_name": lora_name} | settings
    inputs = [
        tensor("text_input", text or case("r16" if lora_name in ["r16", "sheep"] else "r5")["text"]),
        tensor("stream", stream),
        tensor("sampling_parameters", json.dumps(settings)),
        tensor("exclude_input_in_output", True),
        *more,
    ]
    outputs = [triton.InferRequestedOutput("text_output")]
    return dict(model_name=model, inputs=inputs, outputs=outputs, request_id=request_id, parameters=settings)


def text_of(result):
    return b"".join(result.as_numpy("text_output")).decode()


def stream_all(address, requests, headers=None, **options):
    """The pieces by the id of their request, and the errors."""

    async def each_request():
        for each in requests:
            yield each

    async def main():
        pieces, errors = collections.defaultdict(list), []
        async with aio.InferenceServerClient(address, **options) as client:
            async for result, error in client.stream_infer(each_request(), PATIENCE, headers):
                if error:
                    errors.append(str(error))
                else:
                    pieces[result.get_response().id].append(result)
        return pieces, errors

    return asyncio.run(main())


@contextlib.contextmanager
def open_stream(client, headers=None):
    replies = queue.Queue()
    client.start_stream(lambda result, error: replies.put(error or result), headers=headers)
    try:
        yield lambda: replies.get(timeout=PATIENCE)
    finally:
        client.stop_stream(cancel_requests=True)


@pytest.fixture
def serve(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    version = tmp_path / "repository/vllm_model/1"
    version.mkdir(parents=True)
    (version / "model.json").write_text(json.dumps({"model": str(MODELS / "llama"), "enable_lora": "true"}))
    names = {"doll": str(ADAPTERS / "llama/r5"), "sheep": str(ADAPTERS / "llama/r16")}
    (version / "multi_lora.json").write_text(json.dumps(names))
    line = ["serve", "--model-store", tmp_path / "repository", "--http-port", 0, "--device", DEVICE]
    return lambda *flags: in_foreground(*line, *flags, log=tmp_path / "log", cwd=tmp_path)


def test_a_repositorys_adapters_stream_and_the_server_stops_cleanly(serve, tmp_path):
    port = free_port()
    with serve("--grpc-port", port) as process:
        assert process.stdout.readline()
        requests = [request(name, name, "vllm_model", stream=True) for name in ["doll", "wolf", "sheep"]]
        pieces, (error,) = stream_all(f"127.0.0.1:{port}", requests)
        assert "lora_name" in error and "wolf" in error
        for name, reference in ("doll", "r5"), ("sheep", "r16"):
            results = pieces.pop(name)
            assert "".join(map(text_of, results)) == case(reference)["completion"]
            last = [each.get_response().parameters["triton_final_response"].bool_param for each in results]
            assert last == [False] * (len(last) - 1) + [True] and len(last) > 1
            assert results[0].as_numpy("finish_reason") is None
        assert not pieces

        # A stream that stays open doesn't hold it up, and its running request is finished.
        with triton.InferenceServerClient(f"127.0.0.1:{port}") as client, open_stream(client) as next_reply:
            long = request("doll", "", "vllm_model", True, max_tokens="1500", ignore_eos="true")
            client.async_stream_infer(**long)
            reply = next_reply()
            process.send_signal(signal.SIGTERM)
            while not reply.get_response().parameters["triton_final_response"].bool_param:
                reply = next_reply()
            assert process.wait(PATIENCE) == 0
    assert " error: " not in (tmp_path / "log").read_text()


def test_a_port_that_is_taken_is_an_error_only_if_it_was_asked_for(serve, tmp_path):
    # On an address of this test's own, so that the default port is no other program's.
    with socket.create_server(("127.0.80.1", 8001)):
        with serve("--http-address", "127.0.80.1") as process:
            assert process.stdout.readline()
        assert "gRPC is off" in (tmp_path / "log").read_text()
        with serve("--http-address", "127.0.80.1", "--grpc-port", 8001) as process:
            assert process.wait(PATIENCE) == 1
        assert "127.0.80.1:8001: Address already in use" in (tmp_path / "log").read_text()


def test_one_call_gives_whole_answers(client):
    counts = ["return_finish_reason", "return_num_input_tokens", "return_num_output_tokens"]
    asked = request("r16", "é", more=[tensor(name, True) for name in counts], n="2") | {"outputs": None}
    result = client.infer(**asked, headers=OPS)
    assert {each.name: result.as_numpy(each.name).tolist() for each in result.get_response().outputs} == {
        "text_output": [case("r16")["completion"].encode()] * 2,
        "finish_reason": [b"length"] * 2,
        "num_input_tokens": [len(case("r16")["prompt"])] * 2,
        "num_output_tokens": [8, 8],
    }
    assert result.get_response().id == "é"
    plain = client.infer(
        "r5", [tensor("text_input", TEXT)], parameters={"temperature": 0.0, "max_tokens": 8}, headers=OPS
    )
    assert text_of(plain) == TEXT + case("r5")["completion"]


def test_inputs_may_be_typed_and_a_message_must_be_whole(cluster):
    message = service_pb2.ModelInferRequest(model_name="r5")
    for name, text in ("text_input", TEXT), ("sampling_parameters", '{"temperature": 0, "max_tokens": 8}'):
        message.inputs.add(name=name, datatype="BYTES", shape=[1]).contents.bytes_contents.append(
            text.encode()
        )
    message.inputs.add(name="exclude_input_in_output", datatype="BOOL").contents.bool_contents.append(True)
    with grpc.insecure_channel(cluster.settings["grpc"]) as channel:
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        reply = stub.ModelInfer(message, metadata=list(OPS.items()))
        assert text_of(triton.InferResult(reply)) == case("r5")["completion"]
        assert channel.unary_unary("/grpc.health.v1.Health/Check")(b"") == b"\x08\x01"
        infer = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
        for raw, words in (
            (message.SerializeToString()[:-1], "not a message"),
            (b"\x2a\x00" * 2000, "more than"),
        ):
            with pytest.raises(grpc.RpcError, match=words):
                infer(raw)


def test_health_metadata_and_config(cluster, client):
    assert client.is_server_live() and client.is_server_ready() and client.is_model_ready("base")
    assert not client.is_model_ready("base", "2") and not client.is_model_ready("nobody")
    assert client.get_server_metadata().name == "troupe"
    metadata = client.get_model_metadata("base", headers=OPS)
    assert (metadata.name, metadata.versions) == ("base", ["1"])
    listed = [{"name": each.name, "datatype": each.datatype, "shape": each.shape} for each in metadata.inputs]
    assert listed[0] == {"name": "text_input", "datatype": "BYTES", "shape": [1]}
    assert listed == get(cluster, "/v2/models/base", key="ops-key").json()["inputs"]
    config = client.get_model_config("r5", headers=OPS, as_json=True)["config"]
    assert config["input"][1] == {"name": "stream", "data_type": "TYPE_BOOL", "dims": ["1"], "optional": True}
    assert config["output"][0] == {"name": "text_output", "data_type": "TYPE_STRING", "dims": ["-1"]}
    over_http = get(cluster, "/v2/models/r5/config", key="ops-key").json()
    assert config["model_transaction_policy"] == over_http["model_transaction_policy"] == {"decoupled": True}
    assert [each["data_type"] for each in config["output"]] == [
        each["data_type"] for each in over_http["output"]
    ]


def test_refusals_have_their_codes(cluster, client):
    slow = {"authorization": "Bearer slow-key"}
    client.infer(**request("r5"), headers=slow)
    wrong_output = request("r5") | {"outputs": [triton.InferRequestedOutput("logits")]}
    for asked, headers, code, words in [
        (request("r5"), None, "UNAUTHENTICATED", "API key"),
        (request("r16"), ACME, "PERMISSION_DENIED", "r16"),
        (request("r5"), slow, "RESOURCE_EXHAUSTED", "a minute"),
        (request("r5", text="a" * (1 << 20)), OPS, "RESOURCE_EXHAUSTED", "larger than"),
        (request("", model="nobody?"), OPS, "NOT_FOUND", "nobody"),
        (request("r5", top_p="2"), OPS, "INVALID_ARGUMENT", "top_p"),
        (request("r5", stream=True), OPS, "INVALID_ARGUMENT", "ModelStreamInfer"),
        (request("r5", text=b"\xff"), OPS, "INVALID_ARGUMENT", "UTF-8"),
        (request("r5", more=[tensor("image", "")]), OPS, "INVALID_ARGUMENT", "image"),
        (request("r5", more=[tensor("stop", "a", "b")]), OPS, "INVALID_ARGUMENT", "shape"),
        (request("r5", more=[tensor("stream", True)]), OPS, "INVALID_ARGUMENT", "twice"),
        (wrong_output, OPS, "INVALID_ARGUMENT", "logits"),
    ]:
        with pytest.raises(InferenceServerException, match=f"{code}.*{words}"):
            client.infer(**asked, headers=headers)
    with pytest.raises(InferenceServerException, match="PERMISSION_DENIED"):
        client.get_model_config("r16", headers=ACME)
    with pytest.raises(InferenceServerException, match="UNIMPLEMENTED"):
        client.load_model("base")
    for headers, code in (
        (None, "UNAUTHENTICATED"),
        (ACME | {"triton_grpc_error": "true"}, "PERMISSION_DENIED"),
    ):
        with pytest.raises(grpc.RpcError, match=code):
            stream_all(cluster.settings["grpc"], [request("r16")], headers)


def test_a_stream_takes_more_requests_than_it_runs_at_once(cluster):
    requests = [request("r5", str(number), max_tokens="1") for number in range(1200)]
    pieces, errors = stream_all(cluster.settings["grpc"], requests, OPS)
    assert not errors and len(pieces) == 1200
    assert {text_of(result) for (result,) in pieces.values()} == {text_of(pieces["0"][0])}


def test_a_client_that_does_not_read_is_dropped(cluster):
    message = service_pb2.ModelInferRequest(model_name="base")
    message.inputs.add(name="text_input", datatype="BYTES").contents.bytes_contents.append(b"the " * 50_000)
    for name, number in {"n": 100, "max_tokens": 1, "truncate_prompt_tokens": 1}.items():
        message.parameters[name].int64_param = number  # each reply repeats the prompt: 20 MB
    options = [("grpc.http2.bdp_probe", 0), ("grpc.max_receive_message_length", -1)]
    with grpc.insecure_channel(cluster.settings["grpc"], options) as channel:
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        call = stub.ModelStreamInfer(iter([message] * 5), metadata=list(OPS.items()))
        wait_for(lambda: cluster.log.count('"generated_tokens":100') >= 4)
        with pytest.raises(grpc.RpcError, match="CANCELLED"):
            list(call)


def test_leaving_cancels(cluster, client):
    with frozen(cluster, "a"):
        count = lambda: get(cluster, "/v1/status", key="ops-key").json()["nodes"][0]["open_requests"]  # noqa: E731
        with open_stream(client, OPS):
            for _ in range(2):
                client.async_stream_infer(**request("r5", stream=True))
            wait_for(lambda: count() == 2)
        with pytest.raises(InferenceServerException, match="DEADLINE_EXCEEDED"):
            client.infer(**request("r5"), headers=OPS, client_timeout=0.3)
        wait_for(lambda: count() == 0)


def test_it_has_the_fronts_certificate_also_after_a_change(cluster, tmp_path):
    files = {"certificate": tmp_path / "ours.pem", "key": tmp_path / "ours.key"}
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    secure = {"url": cluster.settings["grpc"], "ssl": True, "root_certificates": files["certificate"]}

    def answers(**options):
        with triton.InferenceServerClient(**options) as client, contextlib.suppress(InferenceServerException):
            return text_of(client.infer(**request("r5"), headers=OPS)) == case("r5")["completion"]

    for _ in "first", "renewed":
        subprocess.run([*command.split(), "-out", files["certificate"], "-keyout", files["key"]], check=True)
        cluster.edit(https=files).up()
        wait_for(lambda: answers(**secure))
    assert not answers(url=cluster.settings["grpc"])
