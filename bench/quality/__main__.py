"""Measures SmolLM2's perplexity on a text in each format, by a cluster's prompt log-probabilities."""

import argparse
import hashlib
import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from statistics import fmean

from huggingface_hub import snapshot_download

from bench.common.checkpoints import SCHEMES, at_load, write_checkpoint
from bench.common.report import progress
from bench.common.servers import ROOT, BenchError, Cluster, post, run_benchmark, troupe_cluster
from bench.quality.results import BF16, FP8_CACHE, TITLES, Score, markdown

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORKER = {"devices": ["cpu"], "pool": "512MiB"}
LONGEST_WINDOW = 8192  # the model's context


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("bench/quality/run", description=__doc__)
    add = parser.add_argument
    add("text", type=Path, metavar="TEXT_FILE", help="in UTF-8, such as WikiText-2's test set")
    add("--formats", nargs="+", choices=TITLES, default=list(TITLES), help="default: all; bf16 always runs")
    add("--windows", type=int, default=8, help="from the text's start; default: %(default)s")
    add("--window-tokens", type=int, default=2048, help="default: %(default)s")
    add("--out", type=Path, default=ROOT / "build" / "bench-results", help="for quality.md and quality.json")
    arguments = parser.parse_args()
    if arguments.windows < 1 or not 1 < arguments.window_tokens < LONGEST_WINDOW:
        parser.error(f"--windows must be positive, and --window-tokens from 2 to {LONGEST_WINDOW - 1}")
    return arguments


@contextmanager
def serve(model: Path, name: str) -> Iterator[Cluster]:
    with tempfile.TemporaryDirectory(prefix="troupe-bench-") as temporary:
        folder = Path(temporary)
        settings: dict[str, object] = {"model": model, "quantization": at_load(name)}
        settings["peer_timeout"] = "1m"  # Nothing is timed, so the machine may be busy.
        if name in SCHEMES:
            write_checkpoint(model, SCHEMES[name], folder / "model")
            settings["model"] = folder / "model"
        if name == FP8_CACHE:
            settings["kv_cache"] = "fp8"
        with troupe_cluster(folder, settings, WORKER) as cluster:
            yield cluster


def cut_windows(cluster: Cluster, text: str, count: int, size: int) -> list[list[int]]:
    start = text[: 16 * count * size]  # No text needs more characters for a token.
    body = {"model": "base", "prompt": start, "add_special_tokens": False}
    tokens = post(cluster.port, "/tokenize", body)["tokens"]
    if len(tokens) < count * size:
        raise BenchError(f"the text gives {len(tokens):,} tokens, and the windows need {count * size:,}")
    return [tokens[first : first + size] for first in range(0, count * size, size)]


def score(cluster: Cluster, name: str, windows: list[list[int]]) -> Score:
    def loss(window: list[int]) -> float:
        body = {"model": "base", "prompt": window, "max_tokens": 0, "echo": True, "logprobs": 0}
        logprobs = post(cluster.port, "/v1/completions", body)["choices"][0]["logprobs"]["token_logprobs"]
        if len(logprobs) != len(window) or None in logprobs[1:]:
            raise BenchError("a token of the prompt has no log-probability")
        return -fmean(logprobs[1:])  # Nothing predicts the first.

    plan = cluster.worker_plan()
    result = Score([loss(window) for window in windows], plan["weight_bytes"], plan["tokens"])
    progress(f"{name}: perplexity {result.perplexity:.3f}")
    return result


def main() -> int:
    arguments = parse_arguments()
    try:
        text = arguments.text.read_text(encoding="utf-8")
    except (OSError, UnicodeError) as error:
        raise BenchError(f"can't read {arguments.text}: {error}") from error
    model = Path(
        snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"], ignore_patterns="*/*")
    )

    with serve(model, BF16) as cluster:
        windows = cut_windows(cluster, text, arguments.windows, arguments.window_tokens)
        scores = {BF16: score(cluster, BF16, windows)}
    failures: dict[str, str] = {}
    for name in (name for name in TITLES if name in arguments.formats and name != BF16):
        try:
            with serve(model, name) as cluster:
                scores[name] = score(cluster, name, windows)
        except (BenchError, OSError) as error:
            progress(f"{name} failed: {error}")
            failures[name] = str(error)

    extent = f"{len(windows)} windows of {arguments.window_tokens:,} tokens of {arguments.text.name}"
    page = f"{MODEL}, on {extent}, with speculation off.\n\n{markdown(scores, failures)}"
    content = {
        "model": f"{MODEL}@{model.name}",
        "text_sha256": hashlib.sha256(arguments.text.read_bytes()).hexdigest(),
        "window_tokens": arguments.window_tokens,
        "pool": WORKER["pool"],
        "scores": {name: {"perplexity": each.perplexity, **asdict(each)} for name, each in scores.items()},
        "failures": failures,
    }
    arguments.out.mkdir(parents=True, exist_ok=True)
    (arguments.out / "quality.md").write_text(page)
    (arguments.out / "quality.json").write_text(json.dumps(content, indent=1) + "\n")
    print(page, flush=True)
    return 1 if failures else 0


if __name__ == "__main__":
    run_benchmark("bench/quality/run", main)
