"""`cluster batch`. TROUPE_BATCH_ADAPTERS=500 runs the test of loads at its full size."""

import collections
import json
import os
import random
import re
import shutil
import signal
import subprocess

import pytest
from harness import ADAPTERS, PATIENCE, PROGRAM, adapters, answers, check_answer, head, wait_for, worker
from http_tools import case, post, stopped


@pytest.fixture(scope="module")
def cluster(start_module_cluster):
    return start_module_cluster(adapters=adapters("r5", "r16"), api_key="key")


def line(custom_id, model="r5", **fields):
    body = {
        "model": model,
        "prompt": case("r16" if model == "r16" else "r5")["text"],
        "max_tokens": 8,
        "temperature": 0,
    } | fields
    return {"custom_id": custom_id, "method": "POST", "url": "/v1/completions", "body": body}


def as_text(lines):
    return "".join((each if isinstance(each, str) else json.dumps(each)) + "\n" for each in lines)


class Batch:
    def __init__(self, cluster, folder):
        self.cluster, self.input, self.output = cluster, folder / "in.jsonl", folder / "out.jsonl"
        self.arguments = [self.input, "--output", self.output]

    def run(self, lines=None, status=0):
        if lines is not None:
            self.input.write_bytes(lines if isinstance(lines, bytes) else as_text(lines).encode())
        return self.cluster.run("batch", *self.arguments, status=status).stderr

    def results(self):
        return [json.loads(text) for text in self.output.read_bytes().splitlines()]

    def texts(self):
        answered = [result for result in self.results() if not result["error"]]
        texts = {each["custom_id"]: each["response"]["body"]["choices"][0]["text"] for each in answered}
        assert len(texts) == len(answered)
        return texts


@pytest.fixture
def batch(cluster, tmp_path):
    return Batch(cluster, tmp_path)


def test_each_route_answers_as_over_http(cluster, batch):
    chat = {"model": "r16", "messages": [{"role": "user", "content": "the é"}], "temperature": 0}
    requests = {
        "/v1/completions": (line("")["body"], "choices"),
        "/v1/chat/completions": (chat | {"max_tokens": 8}, "choices"),
        "/v1/messages": (chat | {"max_tokens": 8}, "content"),
        "/v1/responses": ({"input": "the", "max_output_tokens": 16, "temperature": 0}, "status"),
        "/v1/embeddings": ({"model": "r5", "input": "the"}, "data"),
    }
    lines = [{"custom_id": url, "url": url, "body": body} for url, (body, _) in requests.items()]
    assert "5/5 lines, 0 failed" in batch.run(lines)
    for result in batch.results():
        body, part = requests.pop(result["custom_id"])
        assert (result["response"]["status_code"], result["error"]) == (200, None)
        assert (
            result["response"]["body"][part]
            == post(cluster, result["custom_id"], body, key="key").json()[part]
        )
    assert not requests


def test_a_bad_line_is_reported_by_its_number_and_can_be_mended(batch):
    bad = {
        2: ('{"custom_id": "cut', "not valid JSON"),
        3: (line("a"), "line 1 has the same custom_id"),
        4: (line(None), "custom_id"),
        5: (line("e") | {"url": "/v1/adapters"}, "url must be"),
        6: (line("f") | {"method": "GET"}, "POST"),
        7: (line("g") | {"priority": 1}, "'priority' is not known"),
        8: (line("h", stream=True), "stream"),
        9: (line("i", top_p=2), "top_p"),
        10: (line("j", "nobody"), "nobody"),
        11: ("7", "not a JSON object"),
    }
    said = batch.run([line("a"), *(text for text, _ in bad.values()), "", line(13, "r16")], status=1)
    errors = {result["error"]["line"]: result for result in batch.results() if result["error"]}
    assert errors.keys() == bad.keys() and "10 of 12 lines failed" in said
    for number, (_, words) in bad.items():
        assert words in errors[number]["error"]["message"]
        assert re.search(rf"in.jsonl, line {number}: .*{words}", said)
    assert (errors[10]["custom_id"], errors[10]["response"]["status_code"]) == ("j", 404)
    texts = {"a": case("r5")["completion"], 13: case("r16")["completion"]}
    assert batch.texts() == texts

    kept = [result for result in batch.results() if not result["error"]]
    batch.run([line("j"), line(13, "r16"), line("a")])
    assert batch.results()[:-1] == kept and batch.texts() == texts | {"j": texts["a"]}


def test_a_file_as_people_save_it(batch):
    lines = [line("é"), line("b") | {"method": "post", "url": "https://api.example/completions/"}]
    text = "".join(json.dumps(each, ensure_ascii=False) + "\n" for each in lines)
    batch.run(text.encode())
    assert batch.texts() == dict.fromkeys("éb", case("r5")["completion"])
    first = batch.output.read_bytes()
    for saved in [
        "\ufeff" + text.replace("\n", "\r\n") + "\r\n \r\n",
        text.replace("\n", "\r"),
        "\n " + text.replace("\n", "\t\n\ufeff", 1).rstrip(),
        "".join(json.dumps(each, sort_keys=True) + "\n" for each in lines),
    ]:
        assert "has 2 of the answers already" in batch.run(saved.encode())
    for saved, cause in [
        (text.encode("utf-16"), "UTF-16"),
        (json.dumps(lines, indent=2).encode(), "JSON list"),
        (json.dumps(lines[0], indent=2).encode(), "several lines"),
        (b"\n", "empty"),
        ("\ufeff\n\ufeff\n".encode(), "empty"),
        (as_text([line("other")]).encode(), "the input doesn't have"),
    ]:
        assert cause in batch.run(saved, status=1)
    assert batch.output.read_bytes() == first
    assert (
        "not a batch's output" in batch.cluster.run("batch", batch.input, "-o", batch.input, status=1).stderr
    )
    assert batch.input.read_text() == as_text([line("other")])


def test_it_resumes_after_a_kill_with_no_line_lost_or_doubled(cluster, batch):
    lines = [line(f"n{number}", ["r5", "r16"][number % 2]) for number in range(300)]
    batch.input.write_text(as_text(lines))
    batch.output.touch()
    worker_pid = cluster.nodes()["a"]["pid"]  # asking for it later would give the batch time to finish
    for how in signal.SIGKILL, signal.SIGINT:
        size = batch.output.stat().st_size
        command = [PROGRAM, "batch", cluster.file, *batch.arguments, "--concurrency", "1"]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
            try:
                while batch.output.stat().st_size < size + 2000:
                    assert process.poll() is None
                with stopped(worker_pid):
                    assert "another batch is writing" in batch.run(status=1)
                    process.send_signal(how)
                    assert process.wait(PATIENCE) != 0
            finally:
                process.kill()
        with batch.output.open("r+b") as file:
            file.truncate(file.seek(0, os.SEEK_END) - 20)  # as if it came in the middle of a line
    earlier = batch.output.read_bytes().rsplit(b"\n", 1)[0]
    batch.run()
    assert earlier and batch.output.read_bytes().startswith(earlier) and len(batch.results()) == 300
    assert batch.texts() == {each["custom_id"]: case(each["body"]["model"])["completion"] for each in lines}


def test_lines_run_by_adapter_and_then_by_prefix(batch):
    stories = ["the mask " * 20, "the stage " * 20, "the light " * 20]
    keys = [(model, story) for model in ["r5", "r16", "base"] for story in range(3)] * 3
    random.Random(0).shuffle(keys)
    batch.arguments += ["--concurrency", "1"]
    batch.run(
        [line(n, model, prompt=f"{stories[story]}{n}", max_tokens=1) for n, (model, story) in enumerate(keys)]
    )
    order = [keys[result["custom_id"]] for result in batch.results()]
    assert [len(set(order[at : at + 3])) for at in range(0, 27, 3)] == [1] * 9
    assert [model for model, _ in order] == sorted(model for model, _ in keys)


def test_shuffled_lines_load_each_adapter_at_most_twice_on_each_worker(start_cluster, tmp_path):
    count = int(os.environ.get("TROUPE_BATCH_ADAPTERS", "80"))
    # Copies that differ in their config are different content, and give the answers of their originals.
    originals = {f"copy{number}": ["part_a", "part_b"][number % 2] for number in range(count)}
    for name, original in originals.items():
        config = shutil.copytree(ADAPTERS / "llama" / original, tmp_path / name) / "adapter_config.json"
        config.write_text(config.read_text().replace('"revision": null', f'"revision": "{name}"'))
    cluster = start_cluster(adapter_dirs=[tmp_path], log_level="debug")
    check_answer(cluster.url, "copy0", "part_a")
    one_adapter = cluster.workers()[0]["pool"]["adapter_bytes"]
    cluster.edit(nodes=[head(), *(worker(name, pool=20 * one_adapter) for name in "bc")]).up()

    wanted = [(name, number % 2) for name in originals for number in range(20)]
    random.Random(0).shuffle(wanted)
    samples = [answers()[originals[name]]["cases"][which] for name, which in wanted]
    batch = Batch(cluster, tmp_path)
    batch.run([line(n, name, prompt=samples[n]["prompt"]) for n, (name, _) in enumerate(wanted)])
    assert batch.texts() == {n: sample["completion"] for n, sample in enumerate(samples)}

    wait_for(lambda: sum(each["completed"] for each in cluster.workers()) == len(wanted))
    logs = [(cluster.state_dir / f"logs/{name}.log").read_text() for name in "bc"]
    loads = [collections.Counter(re.findall(r"adapter (\w+) is now in the pool", log)) for log in logs]
    print([collections.Counter(each.values()) for each in loads])
    assert len(loads[0] | loads[1]) == count
    assert all(len(each) > 20 and max(each.values()) <= 2 for each in loads)
