"""The speculation benchmark's arithmetic and its prompts. Nothing here is timed."""

import json

import pytest

from bench.speculation.cases import Case, Request, cases_of
from bench.speculation.prompts import SETS
from bench.speculation.results import Outcome, copied_share
from bench.speculation.turns import Answer, Turn


def turn(seconds, last_token=3):
    return Turn([Answer("abc", [1, 2, last_token], 1 + seconds, 2, seconds)], 3)


def verdict(auto):
    return Outcome(Case("", 2, [Request({})]), [turn(1)] * len(auto), auto).ratio().verdict


def test_a_rate_sums_tokens_and_times_before_it_divides():
    both = Turn([Answer("", [0] * 11, 2, 10, 1), Answer("", [0] * 31, 12, 30, 9)], 42)
    assert (both.rate, both.whole_rate) == (4, 3)


def test_a_verdict_needs_five_rounds_and_the_same_answers():
    assert verdict([turn(0.5)] * 3 + [turn(9)] * 2) == "met"
    assert verdict([turn(0.1)] * 2 + [turn(0.6)] * 3) == "**missed**"
    assert verdict([turn(0.1)] * 4) == "too few rounds"
    assert verdict([turn(0.1)] * 4 + [turn(0.1, last_token=4)]) == "**wrong**"


def test_the_copied_share_counts_the_answers_words():
    assert copied_share("one two three four five six", "one two 3 four five") == pytest.approx(0.8)


def test_no_prompt_comes_twice_in_either_set_or_in_both():
    cases = [case for prompts in SETS.values() for case in cases_of(prompts).values()]
    asked = [json.dumps(request.body["messages"]) for case in cases for request in case.requests]
    assert len(set(asked)) == len(asked)
