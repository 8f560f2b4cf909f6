"""`cluster serve` starts from the command lines of the servers that it replaces."""

import contextlib
import json
import shlex
import shutil
import signal

import pytest
from harness import (
    ADAPTERS,
    DEVICE,
    MODELS,
    PATIENCE,
    check_answer,
    complete,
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


@pytest.fixture
def hub_cache(tmp_path, monkeypatch):
    """Has the tiny model and an adapter under the names that the guides use."""
    names = {
        MODEL: [
            "meta-llama/Llama-3.2-3B-Instruct",
            "mistralai/Mistral-7B-Instruct-v0.1",
            "THUDM/chatglm2-6b",
        ],
        R5: ["jeeejeee/llama32-3b-text2sql-spider", "chenchi/lora-chatglm2-6b-guodegang"],
    }
    for folder, repositories in names.items():
        for repository in repositories:
            root = tmp_path / "hub" / f"models--{repository.replace('/', '--')}"
            shutil.copytree(folder, root / "snapshots" / ("a" * 40))
            (root / "refs").mkdir()
            (root / "refs/main").write_text("a" * 40)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    return tmp_path / "hub"


LLAMA, SQL = "meta-llama/Llama-3.2-3B-Instruct", "jeeejeee/llama32-3b-text2sql-spider"
SQL_AS_JSON = json.dumps({"name": "sql-lora", "path": SQL, "base_model_name": LLAMA})


@pytest.mark.parametrize(
    ("line", "name"),
    [
        (f"{LLAMA} --enable-lora --lora-modules sql-lora={SQL}", "sql-lora"),
        (f"{LLAMA} --enable-lora --max-lora-rank 64 --lora-modules '{SQL_AS_JSON}'", "sql-lora"),
        (f"{LLAMA} --enable-lora --lora-target-modules o_proj qkv_proj down_proj", SQL),
        ("THUDM/chatglm2-6b --adapters mylora=chenchi/lora-chatglm2-6b-guodegang", "mylora"),
    ],
)
def test_the_lines_of_the_guides(serve, hub_cache, line, name):
    with serve(*shlex.split(line), "--port", 0) as url:
        check_answer(url, name, "r5")


def test_the_defaults_of_loraxs_chart(serve, hub_cache, monkeypatch):
    line = """--model-id mistralai/Mistral-7B-Instruct-v0.1 --max-input-length 512 --max-total-tokens 1024
        --max-batch-total-tokens 4096 --max-batch-prefill-tokens 2048 --eager-prefill false --compile"""
    monkeypatch.setenv("PORT", str(port := free_port()))
    monkeypatch.setenv("HUGGING_FACE_HUB_TOKEN", "")
    with serve(*line.split()) as url:
        assert url == f"http://127.0.0.1:{port}"
        check_answer(url, SQL, "r5")


def test_a_download_dir_and_a_hub_id_as_lora_path(serve, hub_cache, tmp_path, monkeypatch):
    monkeypatch.delenv("HF_HUB_CACHE")
    shutil.copytree(R1, tmp_path / "tunes/r1")
    with serve(LLAMA, "--download-dir", hub_cache, "--port", 0) as url:
        for path, reference in [(SQL, "r5"), ("tunes/r1", "r1")]:
            load = {"lora_name": reference, "lora_path": path, "is_3d_lora_weight": False}
            assert open_url(f"{url}/v1/load_lora_adapter", load).status == 200
            check_answer(url, reference)
        reply = open_url(f"{url}/v1/load_lora_adapter", {"lora_name": "x", "lora_path": "tunes/absent"})
        assert reply.status != 200 and b"as a folder" in reply.read()
        assert open_url(f"{url}/v1/unload_lora_adapter", {"lora_name": "r5", "lora_int_id": 1}).status == 200


def test_names_a_root_path_a_template_and_a_seed(serve, tmp_path):
    (tmp_path / "chat.jinja").write_text("{{ mark }}{{ messages[0].content }}")
    for name, template in [("own", "own"), ("copy", None)]:
        shutil.copytree(R5, tmp_path / name)
        shutil.copy(f"{MODEL}/chat_template.jinja", tmp_path / name)
        if template:
            (tmp_path / name / "chat_template.jinja").write_text(template)
    flags = ["--served-model-name", "a", "b", "--root-path", "/llm/", "--chat-template", "chat.jinja"]
    flags += ["--default-chat-template-kwargs", '{"mark": "x"}', "--seed", 3, "--port", 0]

    def samples(url):
        return [complete(url, "a", [1, 2], temperature=1.5, ignore_eos=True)["token_ids"] for _ in range(2)]

    def prompt(model, **fields):
        body = {"model": model, "messages": [{"role": "user", "content": "hi"}], "return_token_ids": True}
        ids = json.load(open_url(f"{url}/v1/chat/completions", body | fields | {"max_tokens": 1}))[
            "prompt_token_ids"
        ]
        return json.load(open_url(f"{url}/detokenize", {"model": model, "tokens": ids}))["prompt"].strip()

    with serve(MODEL, *flags) as url:
        first = samples(url)
        check_answer(url, "b", "base")
        check_answer(f"{url}/llm", "a", "base")
        assert [card["id"] for card in json.load(open_url(f"{url}/llm/v1/models"))["data"]] == ["a", "b"]
        assert open_url(f"{url}/v2/models/b/ready").status == 200
        assert open_url(f"{url}/v1/adapters", {"name": "b", "source": "own"}).status == 400
        assert [prompt("b"), prompt("copy"), prompt("own")] == ["xhi", "xhi", "own"]
        assert prompt("a", chat_template_kwargs={"mark": "y"}) == "yhi"
    with serve(MODEL, *flags) as url:
        assert samples(url) == first and first[0] != first[1]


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
