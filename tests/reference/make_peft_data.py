"""Makes tests/data/{models,adapters,answers}. Needs torch, transformers and peft; the tests do not.

    python tests/reference/make_peft_data.py [MODEL...]

Seeds are fixed, but git keeps every version of the output, so regenerate only what must change.
"""

import json
import os
import shutil
import sys
import warnings
import zlib
from pathlib import Path

import split_layouts
import torch
import transformers
from answers import LEAST_EFFECT_IN_TOLERANCES, distance, make_answers
from tiny_adapters import ADAPTERS, Blend, load_adapter, save_adapter, save_blend, tokenizer_of
from tiny_models import MODELS, as_transformers_4, load_model, make_config, save_model
from tiny_tokenizer import make_tokenizer

DATA = Path(__file__).resolve().parent.parent / "data"


def seed(name):
    torch.manual_seed(zlib.crc32(name.encode()))


def report(name, answers, effect):
    print(f"{name:32} tolerance {answers['tolerance']:.3f}, effect {effect:.1f} tolerances", flush=True)


def make_base(spec, folder):
    seed(spec.name)
    tokenizer = make_tokenizer()
    save_model(spec, tokenizer, folder)
    answers = make_answers(load_model(folder), tokenizer, spec.prompt_lengths)
    for changes in spec.contrasts:
        effect = distance(answers, load_model(folder, make_config(spec, changes)))
        report(f"{spec.name} {next(iter(changes))}", answers, effect)
        assert effect > 2
    if not spec.conversion:
        old = folder / "config.v4.json"
        config = as_transformers_4(json.loads((folder / "config.json").read_text()))
        old.write_text(json.dumps(config, indent=2) + "\n")
        assert distance(answers, load_model(folder, transformers.AutoConfig.from_pretrained(old))) < 0.01
    return answers


def make_adapter(spec, model_spec, model_folder, folder):
    name = f"{model_spec.name}/{spec.name}"
    seed(name)
    if isinstance(spec, Blend):
        save_blend(spec, model_folder, folder)
    else:
        save_adapter(spec, model_folder, folder, fuses_qkv=bool(model_spec.conversion))
    config = make_config(model_spec).get_text_config()
    config.num_experts = getattr(config, "num_local_experts", None) or getattr(config, "num_experts", None)
    if spec.layout:
        split_layouts.edit(folder, lambda tensors: split_layouts.prepare(spec.layout, tensors, config))
    # The answers are those of the files as PEFT loads them, not of the model that was saved.
    model = load_adapter(spec, model_folder, folder)
    answers = make_answers(model, tokenizer_of(spec), model_spec.prompt_lengths, spec.mention)
    effect = distance(answers, load_model(model_folder))
    report(name, answers, effect)
    assert effect > LEAST_EFFECT_IN_TOLERANCES
    if spec.layout:
        split_layouts.rewrite(spec.layout, folder, config)
    if isinstance(spec, Blend):
        answers["blend"] = {key: value for key, value in vars(spec).items() if key != "name"}
    return answers


def make(spec):
    folder, adapters = Path(spec.name), DATA / "adapters" / spec.name
    for old in (folder, adapters):
        shutil.rmtree(old, ignore_errors=True)
    answers = {"base": make_base(spec, folder)}
    for adapter in ADAPTERS[spec.name]:
        answers[adapter.name] = make_adapter(adapter, spec, folder, adapters / adapter.name)
    if spec.conversion:
        spec.conversion.rewrite(folder, adapters.iterdir())
    write_answers(spec.name, answers)


def write_answers(model, answers):
    lines = (f'"{name}": {json.dumps(entry, separators=(",", ":"))}' for name, entry in answers.items())
    (DATA / "answers" / f"{model}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def prepare():
    warnings.simplefilter("ignore")  # PEFT warns of most of what is tested here
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    for folder in ("models", "adapters", "answers"):
        (DATA / folder).mkdir(parents=True, exist_ok=True)
    os.chdir(DATA / "models")  # so that adapters name their base by a relative path


def make_named(specs, maker):
    """Makes those that the command line names, or all."""
    prepare()
    by_name = {spec.name: spec for spec in specs}
    for name in sys.argv[1:] or by_name:
        maker(by_name[name])


if __name__ == "__main__":
    make_named(MODELS, make)
