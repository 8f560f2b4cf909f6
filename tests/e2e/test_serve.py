"""`cluster serve` starts from the command lines of the servers that it replaces."""

import contextlib
import json
import signal

import pytest
from harness import (
    ADAPTERS,
    DEVICE,
    MODELS,
    PATIENCE,
    check_answer,
    free_port,
    in_foreground,
    open_url,
    processes_under,
    run,
)

MODEL = str(MODELS / "llama")
R1, R5 = ADAPTERS / "llama/r1", ADAPTERS / "llama/r5"


@pytest.fixture
def serve(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))

    @contextlib.contextmanager
    def serving(*flags, shards=1):
        devices = ["--devices", ",".join([DEVICE] * shards)] if DEVICE != "cpu" else ["--device", DEVICE]
        with in_foreground("serve", *flags, *devices, log=tmp_path / "log", cwd=tmp_path) as process:
            url = process.stdout.readline().strip()
            assert url, (tmp_path / "log").read_text()
            yield url
            process.send_signal(signal.SIGTERM)
            assert process.wait(PATIENCE) == 0
        assert processes_under(tmp_path) == []
        assert list(tmp_path.glob("troupe-*")) == []

    return serving


def test_lmdeploy(serve):
    port = free_port()
    with serve(MODEL, "--server-port", port, "--server-name", "127.0.0.1", "--adapters", R5) as url:
        assert url == f"http://127.0.0.1:{port}"
        check_answer(url, "default", "r5")


def test_vllm(serve, tmp_path):
    with serve(MODEL, "--enable-lora", "--lora-modules", f"a={R1}", f"b={R5}", "--port", 0) as url:
        check_answer(url, "a", "r1")
        check_answer(url, "b", "r5")
        check_answer(url, MODEL, "base")
        check_answer(url, "r16")  # it lies beside the others
        outside = {"lora_name": "c", "lora_path": str(ADAPTERS / "qwen2/r1")}
        assert b"--adapter-dir" in open_url(f"{url}/v1/load_lora_adapter", outside).read()
    assert "--enable-lora is not needed" in (tmp_path / "log").read_text()


def test_lorax(serve):
    with serve("--model-id", MODEL, "--port", free_port(), "--max_total_tokens=128") as url:
        check_answer(url, MODEL, "base")
        assert open_url(f"{url}/v1/completions", {"model": MODEL, "prompt": [1] * 200}).status == 400


def test_four_shards(serve):
    with serve(MODEL, "--tp", 4, "--adapters", R5, "--port", 0, shards=4) as url:
        check_answer(url, "default", "r5")


def test_two_shards_in_nf4(serve):
    with serve(
        "--model-id", MODEL, "--num-shard", 2, "--quantize", "bitsandbytes-nf4", "--port", 0, shards=2
    ) as url:
        check_answer(url, MODEL, "base", model="llama_nf4_at_load")


def test_triton(serve, tmp_path):
    version = tmp_path / "repository/vllm_model/1"
    version.mkdir(parents=True)
    (version / "model.json").write_text(
        json.dumps({"model": MODEL, "enable_lora": "true", "max_lora_rank": 16})
    )
    (version / "multi_lora.json").write_text(json.dumps({"doll": str(R5)}))
    with serve("--model-repository", "repository", "--http-port", 0) as url:
        check_answer(url, "vllm_model", "base")
        check_answer(url, "doll", "r5")


@pytest.mark.parametrize(
    "flag", [("--quantize", "bitsandbytes"), ("--quantization", "gguf"), ("--made-up", 1)]
)
def test_what_is_not_supported_is_refused_by_name(flag):
    assert flag[0] in run("serve", MODEL, *flag, status=2).stderr
