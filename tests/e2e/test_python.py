"""The module `troupe`, from the build folder."""

import array
import asyncio
import gc
import json
import os
import pickle
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from harness import ADAPTERS, PATIENCE, ROOT, adapters, answers, wait_for

sys.path.append(str(ROOT / "build/python"))
pytest.importorskip("troupe._native", reason="needs Python's headers at the time of the build")
import troupe  # noqa: E402

PROMPT = answers()["base"]["cases"][0]["prompt"]
TYPES = {"F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}


@pytest.fixture(scope="module")
def cluster(start_module_cluster):
    return start_module_cluster(adapters=adapters("r5", "r16"))


@pytest.fixture(scope="module")
def client(cluster):
    with troupe.Client(cluster.file) as client:
        yield client


def saved(name):
    """The arrays and the config of a test adapter."""
    folder = ADAPTERS / "llama" / name
    data = (folder / "adapter_model.safetensors").read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:start])
    header.pop("__metadata__", None)
    arrays = {
        key: np.frombuffer(data[start:][slice(*at["data_offsets"])], TYPES[at["dtype"]]).reshape(at["shape"])
        for key, at in header.items()
    }
    return arrays, json.loads((folder / "adapter_config.json").read_text())


def check(answer, reference):
    expected = answers()[reference]
    case = expected["cases"][0]
    assert (answer.token_ids, answer.text) == (case["tokens"], case["completion"])
    assert answer.logprobs == pytest.approx(case["logprobs"], abs=expected["tolerance"])


def prompt_of(reference):
    return answers()[reference]["cases"][0]["prompt"]


def greedy(client, model, like="r5", **options):
    return client.generate(prompt_of(like), model=model, temperature=0, max_tokens=8, **options)


def test_an_answer_equals_pefts(client):
    case = answers()["r5"]["cases"][0]
    answer = greedy(client, "r5", top_logprobs=3, score_prompt=True)
    check(answer, "r5")
    assert answer.prompt_logprobs == pytest.approx(case["prompt_logprobs"], abs=answers()["r5"]["tolerance"])
    assert list(answer.top_logprobs[0].items())[0] == (case["tokens"][0], answer.logprobs[0])
    assert [len(top) for top in answer.top_logprobs] == [3] * 8
    assert (answer.finish_reason, answer.version, answer.prompt_token_ids) == ("length", 1, case["prompt"])
    assert pickle.loads(pickle.dumps(answer)) == answer
    check(greedy(client, None, "base"), "base")


def test_a_prompt_is_text_or_ids_or_messages(client):
    text = answers()["base"]["cases"][0]["text"]
    assert client.tokenize(text) == PROMPT and client.detokenize(np.array(PROMPT)) == text
    for prompt in text, np.array(PROMPT), tuple(PROMPT), list(np.array(PROMPT)):
        assert client.generate(prompt, max_tokens=1).prompt_token_ids == PROMPT
    chat = [{"role": "user", "content": "the mask é"}]
    rendered = client.detokenize(client.generate(chat, max_tokens=1).prompt_token_ids)
    assert "the mask é" in rendered and len(rendered) > len("the mask é")
    assert len(client.tokenize(chat, add_generation_prompt=False)) < len(client.tokenize(chat))


def test_options_reach_the_request(client):
    stopped = greedy(client, "r5", stop="pac")
    assert (stopped.text, stopped.finish_reason) == (" toight ", "stop")
    assert greedy(client, "r5", logit_bias={7: 100}).token_ids == [7] * 8
    assert client.generate("the", choices=["mask", "stage"], max_tokens=20).text in ["mask", "stage"]
    assert client.generate("the", json_schema={"enum": [12]}, max_tokens=20).text.strip() == "12"


def test_processed_log_probabilities_are_those_of_the_draw(client):
    answer = client.generate(
        PROMPT, temperature=0.5, top_k=3, top_logprobs=100, processed_logprobs=True, max_tokens=4
    )
    for token, logprob, top in zip(answer.token_ids, answer.logprobs, answer.top_logprobs, strict=True):
        assert len(top) == 100 and top[token] == logprob
        assert np.exp(list(top.values())[:3]).sum() == pytest.approx(1, abs=1e-3)


def test_scores_and_vectors_equal_pefts(client):
    recorded = json.loads((ROOT / "tests/data/trainers/outputs/llama.json").read_text())
    classes, r16 = recorded["pooled"]["classes"], recorded["pooled"]["r16"]
    client.push("classes", ROOT / "tests/data" / classes["adapter"])
    scores = client.classify(recorded["texts"], model="classes")
    assert np.array(scores) == pytest.approx(np.array(classes["values"]), abs=classes["tolerance"])
    vectors = np.array(client.embed(recorded["prompts"], model="r16", normalize=False))
    assert vectors == pytest.approx(np.array(r16["values"]), abs=r16["tolerance"])
    units = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    assert np.array(client.embed(recorded["prompts"], model="r16")) == pytest.approx(units, abs=0.01)
    chat = [{"role": "user", "content": "the mask"}]
    ids = client.tokenize(chat, add_generation_prompt=False)
    assert client.embed([chat])[0] == pytest.approx(client.embed([ids])[0], abs=0.01)
    with pytest.raises(troupe.InvalidError):
        client.classify(["the"], model="r5")


def test_each_sample_has_its_own_seed(client):
    groups = client.sample([PROMPT, PROMPT[:5]], n=3, seed=10, model="r5", max_tokens=6, ignore_eos=True)
    assert [[answer.seed for answer in group] for group in groups] == [[10, 11, 12], [13, 14, 15]]
    assert [group[2].prompt_token_ids for group in groups] == [PROMPT, PROMPT[:5]]
    assert len({tuple(answer.token_ids) for group in groups for answer in group}) == 6
    assert client.sample([]) == []


def test_more_samples_than_a_front_lets_wait(client):
    groups = client.sample(([token] for token in range(1, 51)), n=100, max_tokens=1)
    assert [(len(group), group[-1].prompt_token_ids) for group in groups] == [
        (100, [i]) for i in range(1, 51)
    ]


def test_a_streams_pieces_add_up(client):
    stream = client.stream(prompt_of("r16"), model="r16", temperature=0, max_tokens=8)
    pieces = list(stream)
    check(stream.answer, "r16")
    assert "".join(piece.text for piece in pieces) == stream.answer.text
    assert [piece.finish_reason for piece in pieces] == [None] * (len(pieces) - 1) + ["length"]
    assert list(stream) == []


def test_arrays_push_as_their_folder_does(client):
    arrays, config = saved("r16")
    from_folder = client.push("folder", ADAPTERS / "llama/r16")
    transposed = {key: np.asfortranarray(value) for key, value in arrays.items()}
    pushed = client.push("arrays", transposed, config, note="step 1")
    assert (pushed.fingerprint, pushed.version, pushed.note) == (from_folder.fingerprint, 1, "step 1")
    check(greedy(client, "arrays", "r16"), "r16")

    with pytest.raises(troupe.ConflictError):
        client.push("arrays", *saved("r5"))
    assert client.push("arrays", *saved("r5"), replace=True).version == 2
    check(greedy(client, "arrays"), "r5")
    check(greedy(client, "arrays@1", "r16"), "r16")
    assert client.roll_back("arrays").version == 1
    assert client.push("arrays", *saved("r5"), stage=True).traffic == 0
    assert [version.traffic for version in client.split_traffic("arrays", {1: 3, 3: 1})] == [0.75, 0, 0.25]
    client.remove("arrays")
    names = [adapter.name for adapter in client.adapters()]
    assert "folder" in names and "arrays" not in names


@pytest.mark.parametrize("kind", TYPES)
def test_each_type_of_array(client, kind):
    arrays, config = saved("r5")
    config["target_modules"] = set(config["target_modules"])  # as in a LoraConfig
    client.push(kind, {key: value.astype(TYPES[kind]) for key, value in arrays.items()}, config)
    check(greedy(client, kind), "r5")


def test_errors_are_typed_and_name_the_argument(client, tmp_path):
    arrays, config = saved("r5")
    key = next(iter(arrays))
    for call, field, words in [
        (lambda: client.generate("the", top_p=2), "top_p", "top_p"),
        (lambda: client.generate("the", max_tokens="8"), "max_tokens", "whole number"),
        (lambda: client.generate("the", seed=-1), "seed", "range"),
        (lambda: client.generate("the", bad_words="mask"), "bad_words", "a list"),
        (lambda: client.generate("\ud800"), "text", "Unicode"),
        (lambda: client.generate(["the", "mask"]), "token_ids", "whole number"),
        (lambda: client.generate(b"the"), "prompt", "bytes"),
        (lambda: client.generate("the", tools=[]), "tools", "messages"),
        (lambda: client.generate("the", regex="a", choices=["a"]), "regex", "only one"),
        (lambda: client.sample("the"), "prompts", "list"),
        (lambda: client.sample(["the"], n=0), "n", "n"),
        (lambda: client.push("bad", arrays), "config", "config"),
        (lambda: client.push("bad", 5), "adapter", "int"),
        (lambda: client.push("bad", {key: np.zeros(2)}, config), "adapter", "float64"),
        (lambda: client.push("bad", {key: np.zeros(2, ">f4")}, config), "adapter", key),
        (lambda: client.push("bad", {key: array.array("i", [1])}, config), "adapter", key),
        (lambda: client.push("bad", {key: [1.0]}, config), "adapter", "list"),
    ]:
        with pytest.raises(troupe.InvalidError, match=words) as refusal:
            call()
        assert pickle.loads(pickle.dumps(refusal.value)).field == field
    with pytest.raises(troupe.InvalidError, match="stray"):
        client.push("bad", arrays | {"stray": arrays[key]}, config)
    with pytest.raises(TypeError, match="max_token"):
        client.generate("the", max_token=8)
    with pytest.raises(troupe.NotFoundError):
        list(client.stream("the", model="bad"))
    with pytest.raises(troupe.UnavailableError, match="cluster up"):
        troupe.Client(tmp_path)


@pytest.fixture
def frozen(cluster, client):
    """While the worker stands still no request can end but by being cancelled."""
    pid = cluster.nodes()["a"]["pid"]
    os.kill(pid, signal.SIGSTOP)

    def open_requests():
        with troupe.Client(cluster.file) as other:
            return other.status()["nodes"][0]["open_requests"]

    yield open_requests
    os.kill(pid, signal.SIGCONT)


def test_leaving_cancels(cluster, client, frozen):
    async def leave_in_a_loop():
        async with troupe.AsyncClient(cluster.file) as own:
            task = asyncio.ensure_future(own.sample([PROMPT] * 2))
            async with own.stream(PROMPT):
                await asyncio.to_thread(wait_for, lambda: frozen() == 3)
            task.cancel()
            await asyncio.to_thread(wait_for, lambda: frozen() == 0)

    dropped, closed = client.stream(PROMPT), client.stream(PROMPT)
    with ThreadPoolExecutor() as pool, client.stream(PROMPT):
        reader = pool.submit(list, closed)  # which holds no GIL as it waits
        wait_for(lambda: frozen() == 3)
        del dropped
        closed.close()
        assert reader.result(PATIENCE) == []
    wait_for(lambda: frozen() == 0)
    asyncio.run(leave_in_a_loop())


def test_ctrl_c_cancels_and_the_client_goes_on(cluster, frozen):
    script = f"""
import signal, troupe
signal.signal(signal.SIGINT, signal.default_int_handler)
client = troupe.Client({str(cluster.file)!r})
try:
    client.generate("the")
except KeyboardInterrupt:
    print(len(client.tokenize("the")) > 0, flush=True)
input()
running = client.stream("the")
"""
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    environment = os.environ | {"PYTHONPATH": str(ROOT / "build/python")}
    with subprocess.Popen([sys.executable, "-c", script], env=environment, text=True, **pipes) as process:
        try:
            wait_for(lambda: frozen() == 1)
            process.send_signal(signal.SIGINT)
            assert process.stdout.readline() == "True\n"
            wait_for(lambda: frozen() == 0)
            assert process.communicate("\n", PATIENCE) == ("", "") and process.returncode == 0
        finally:
            process.kill()


def test_closing_fails_open_calls_and_leaves_no_thread(cluster, frozen):
    threads = threading.active_count()
    client = troupe.Client(cluster.state_dir)
    stream = client.stream(PROMPT)
    client.close()
    for call in lambda: next(stream), client.adapters:
        with pytest.raises(troupe.UnavailableError):
            call()
    troupe.Client(cluster.file).adapters()
    gc.collect()
    wait_for(lambda: threading.active_count() <= threads)


def test_async_calls_run_together(cluster):
    record = json.loads((cluster.state_dir / "client.json").read_text())
    host, port = record["addresses"][0].rsplit(":", 1)
    files = [cluster.state_dir / record[key] for key in ["ca", "certificate", "key"]]
    client = troupe.AsyncClient(troupe.Endpoint([(host, int(port))], *files))

    async def main(name):
        await client.push(name, *saved("r5"))
        for answer in await asyncio.gather(*(greedy(client, name) for _ in range(20))):
            check(answer, "r5")
        stream = client.stream(prompt_of("r5"), model=name, temperature=0, max_tokens=8)
        assert "".join([piece.text async for piece in stream]) == answers()["r5"]["cases"][0]["completion"]
        with pytest.raises(troupe.NotFoundError):
            await client.remove("nothing")

    asyncio.run(main("first loop"))
    asyncio.run(main("second loop"))


def test_a_forked_child_needs_its_own_client(cluster):
    script = f"""
import os, troupe
client = troupe.Client({str(cluster.file)!r})
if os.fork() == 0:
    try:
        client.adapters()
    except troupe.InvalidError as error:
        print(error, len(troupe.Client({str(cluster.file)!r}).generate("the", max_tokens=1).token_ids))
else:
    print(os.wait()[1], len(client.generate("the", max_tokens=1).token_ids))
"""
    environment = os.environ | {"PYTHONPATH": str(ROOT / "build/python")}
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, timeout=PATIENCE)
    assert output == b"a process that was forked needs its own client 1\n0 1\n"
