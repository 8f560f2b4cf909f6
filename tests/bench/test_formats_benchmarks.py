"""The checkpoints and the verdicts of the benchmarks that compare formats. Nothing here is timed."""

import math
from dataclasses import replace

import numpy as np
import pytest

from bench.common.checkpoints import SCHEMES, matrix_tensors, write_checkpoint
from bench.common.reference import Reference
from bench.common.synthetic import read_tensors, to_float, write_model
from bench.cpu.cases import ADAPTERS, STREAM, TOY
from bench.cpu.format_results import CASES, FORMATS, FormatResults, turn_of, turns_of
from bench.quality.results import Score, markdown


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    write_model(folder, TOY.shape)
    return folder


@pytest.mark.parametrize(
    "name, values, packed, scale",
    [
        ("int4", [-7.5, 7.5, 1, -1.4], [0xF0, 0x79], 0x3F80),
        ("int8", [-127.5, 127.5, 1], [0, 255, 129], 0x3F80),
        ("nvfp4", [6, -0.5, 2.5, -3.5], [0x97, 0xE4], 0x7E),
        ("mxfp4", [13, -1, 5, -7], [0x97, 0xE4], 128),
    ],
)
def test_the_first_weight_takes_the_lowest_bits_and_ties_go_to_even(name, values, packed, scale):
    weight = np.zeros((1, 128), np.float32)
    weight[0, : len(values)] = values
    tensors = SCHEMES[name].pack(weight, float(np.abs(weight).max()))
    assert tensors["weight_packed"].view(np.uint8)[0, : len(packed)].tolist() == packed
    assert tensors["weight_scale"][0, 0] == scale
    assert not SCHEMES[name].unpack(tensors, slice(None))[0, len(values) :].any()


@pytest.mark.parametrize("name", SCHEMES)
def test_a_checkpoint_holds_nearly_the_models_weights(model, tmp_path, name):
    write_checkpoint(model, SCHEMES[name], tmp_path)
    plain, packed = (read_tensors(folder / "model.safetensors") for folder in (model, tmp_path))
    for path, _, _ in TOY.shape.projections():
        weight = to_float(plain[f"{path}.weight"])
        error = SCHEMES[name].unpack(matrix_tensors(packed, path), slice(None)) - weight
        assert np.linalg.norm(error) < (0.005 if name == "int8" else 0.15) * np.linalg.norm(weight)

    prompt, answer = [300, 400], [500, 600]
    exact = Reference(model, TOY.shape).logits(prompt, answer)
    near = Reference(tmp_path, TOY.shape, packing=name).logits(prompt, answer)
    assert 0 < np.linalg.norm(near - exact) < 0.5 * np.linalg.norm(exact)


def verdicts(rates, rounds=5, checked=True, formats=FORMATS):
    size = replace(TOY, turns=turns_of(CASES, formats))
    figures = {turn_of(*turn): rate for turn, rate in rates.items()}
    results = FormatResults(size, "A processor", 2, checked, [figures] * rounds)
    return [target.verdict for target in results.targets()]


def test_each_format_is_held_to_bf16_in_the_same_case():
    rates = {(STREAM, "bf16"): 10, (STREAM, "int4"): 20, (STREAM, "q4_0"): 23}
    rates |= {(ADAPTERS, "bf16"): 100, (ADAPTERS, "fp8"): 91, (ADAPTERS, "int8"): 89}
    assert verdicts(rates) == ["met", "**missed**", "met", "**missed**", *["not measured"] * 4]
    assert verdicts(rates, formats=["bf16", "fp8"]) == ["met"]
    assert verdicts(rates, formats=["bf16", "fp8"], rounds=4) == ["too few rounds"]
    assert verdicts(rates, formats=["bf16", "fp8"], checked=False) == ["not checked"]


def test_perplexity_is_taken_over_all_windows_at_once():
    plain = Score([math.log(5), math.log(20)], 270_000_000, 1000)
    page = markdown({"bf16": plain, "kv-fp8": Score([math.log(10.3)] * 2, 270_000_000, 1950)}, {})
    assert "| bf16 | 270 | 10.00 |  |" in page and "| 10.30 | +3.00% |" in page
    assert "| ≤ 1.02 | 1.03 | **missed** |" in page and "| ≥ 1.9 | 1.95 | met |" in page
