"""The CPU benchmark's arithmetic: its limit and its verdicts. Nothing here is timed."""

import shutil
from dataclasses import replace

import pytest

from bench.common.report import OURS
from bench.common.servers import ROOT
from bench.common.synthetic import LLAMA32_1B, Shape
from bench.cpu import pages
from bench.cpu.cases import ADAPTERS, BASE, LARGE, LLAMA_CPP, PEFT, PREFILL, SMALL, STREAM, Case
from bench.cpu.limits import Ceilings, limit_rate, step_cost
from bench.cpu.results import Results, Round

# One layer of 4 × (4 + 2 + 2 + 4 + 3 × 8) = 144 weights, a head of 40, and 4 numbers of KV a token.
# An adapter has 16 × (8 + 6 + 6 + 8 + 3 × 12) = 1,024 weights.
TINY = Shape(layers=1, hidden=4, intermediate=8, heads=2, kv_heads=1, vocab=10, tied=True, rope_theta=1)
CEILINGS = Ceilings(fp32=200e9, bf16=400e9, onednn=300e9, reads=40e9)


def test_a_step_counts_the_head_for_sampled_rows_and_each_adapters_bytes_once():
    case = Case("", "", ("a", "a", None))
    # Three new tokens after five meet 6 + 7 + 8 keys, and as many values.
    multiplications = 3 * (3 * 144 + 21 * 2 * 4 + 40) + 2 * 3 * 1024
    numbers = 144 + 40 + 1024 + 3 * 8 * 4
    assert step_cost(TINY, case, cached=5, new=3) == (2 * multiplications, 2 * numbers)


def test_the_limit_takes_the_longer_time_in_each_step():
    case = Case("", "", prompt_tokens=4, new_tokens=3)
    ceilings = Ceilings(fp32=1, bf16=2, onednn=0, reads=1)
    # The three steps have 1,392, 448 and 464 operations, and 400, 408 and 416 bytes.
    assert limit_rate(TINY, case, ceilings) == pytest.approx(3 / (1392 / 2 + 408 + 416))
    assert limit_rate(TINY, replace(case, decoding_only=True), ceilings) == pytest.approx(2 / (408 + 416))
    assert limit_rate(TINY, replace(case, new_tokens=1), ceilings) == pytest.approx(4 / (1392 / 2))


def test_the_large_shape_has_the_published_number_of_parameters():
    norms = (2 * LLAMA32_1B.layers + 1) * LLAMA32_1B.hidden
    assert LLAMA32_1B.layer_parameters() + LLAMA32_1B.vocab * LLAMA32_1B.hidden + norms == 1_235_814_400


def results_of(rounds, size=LARGE):
    return Results(size, "A processor", 2, 0.1, [Round(CEILINGS, rates) for rates in rounds])


def verdict(results, name):
    return next(ratio.verdict for ratio in results.table() if ratio.name == name)


def base_verdict(pairs):
    rounds = [
        {(OURS, BASE): ours} | ({(LLAMA_CPP, BASE): theirs} if theirs else {}) for ours, theirs in pairs
    ]
    return verdict(results_of(rounds), "16 base requests, to llama.cpp")


def test_a_target_is_judged_by_the_median_of_the_rounds_ratios():
    # The ratio of the medians would be 30 / 20, the mean ratio 1.64, and both would meet 1.5.
    assert base_verdict([(14, 10), (21, 15), (30, 25), (40, 20), (44, 20)]) == "**missed**"
    # Here the ratio of the medians would be 1.2.
    assert base_verdict([(15, 10), (18, 12), (30, 30), (32, 25), (45, 30)]) == "met"


def test_a_verdict_needs_five_rounds_of_both_systems():
    assert base_verdict([(40, 10)] * 4) == "too few rounds"
    assert base_verdict([(40, 10)] * 4 + [(40, None)]) == "too few rounds"
    assert base_verdict([(40, None)] * 5) == "not measured"


def test_the_better_of_two_peers_needs_both():
    name = "16 requests on 16 adapters, to the better of llama.cpp and PEFT"
    rates = {(OURS, ADAPTERS): 100, (LLAMA_CPP, ADAPTERS): 20}
    assert verdict(results_of([rates] * 5, SMALL), name) == "not measured"
    assert verdict(results_of([rates | {(PEFT, ADAPTERS): 30}] * 5, SMALL), name) == "met"
    assert verdict(results_of([rates | {(PEFT, ADAPTERS): 40}] * 5, SMALL), name) == "**missed**"


def test_a_peer_that_passes_the_limit_in_one_round_voids_the_targets_set_by_it():
    name = "Prefill of 1,024 tokens, to the limit"
    rates = {(OURS, PREFILL): 0.8 * limit_rate(LLAMA32_1B, PREFILL, CEILINGS)}
    assert verdict(results_of([rates] * 5), name) == "met"
    too_fast = rates | {(LLAMA_CPP, STREAM): 1.02 * limit_rate(LLAMA32_1B, STREAM, CEILINGS)}
    results = results_of([rates] * 4 + [too_fast])
    assert verdict(results, name) == "**the limit is wrong**"
    assert "102% of the limit: llama.cpp, one stream" in pages.markdown(results, "chart.svg")


@pytest.mark.parametrize("size, other", [(SMALL, LARGE), (LARGE, SMALL)])
def test_a_run_rewrites_only_its_own_shapes_part_of_the_docs(tmp_path, size, other):
    (tmp_path / "performance").mkdir()
    page = shutil.copy(ROOT / "docs" / "performance.md", tmp_path / "performance.md")
    pages.write_docs(results_of([{(OURS, BASE): 11.1}], other), tmp_path)
    pages.write_docs(results_of([{(OURS, BASE): 22.2}], size), tmp_path)
    pages.write_docs(results_of([{(OURS, BASE): rate} for rate in (35, 33.3, 31)], size), tmp_path)
    text = page.read_text()
    assert "| Troupe |  | 11.1 |" in text and "| Troupe |  | 33.3 (31.0–35.0) |" in text
    assert "| Troupe |  | 22.2 |" not in text
