"""Makes tests/data/trainers/{adapters,outputs}: what transformers and PEFT give besides tokens.

python tests/reference/make_trainer_data.py

Needs torch, transformers and peft; the tests do not. Tolerances come from bf16's noise, as in answers.py.
"""

import copy
import json
import random
import shutil

import torch
import transformers
from answers import TOLERANCE_IN_NOISES, draw_prompts, measure_noise, rounded
from make_peft_data import DATA, prepare, seed
from peft import LoraConfig, PeftModel, get_peft_model
from tiny_adapters import Adapter, lora, pretend_to_train
from tiny_models import load_model
from tiny_tokenizer import make_tokenizer
from transformers import AutoModel, AutoModelForSequenceClassification

OUT = DATA / "trainers"
PADDING = 0
# By model: each classifier's labels and settings.
CLASSIFIERS = {
    "llama": {"classes": (5, lora(4, "all-linear")), "reward": (1, lora(modules_to_save=["norm"]))},
    "qwen3": {"reward": (1, lora(4, ["embed_tokens", "v_proj"]))},
    "gpt2": {"classes": (3, lora(4, ["c_attn"], fan_in_fan_out=True))},
    "qwen3_next": {"classes": (2, lora(4, ["in_proj_qkvz", "o_proj"]))},
}
EMBEDDERS = {"llama": ["r16", "norms"], "qwen3": ["embedding_lora"]}
SAMPLINGS = [
    {"temperature": 0.7},
    {"temperature": 0, "repetition_penalty": 1.3},
    {"temperature": 1.3, "top_k": 6},
    {"temperature": 0.5, "top_p": 0.7},
    {"temperature": 0.8, "min_p": 0.2},
    {"temperature": 1.2, "top_k": 10, "top_p": 0.7, "min_p": 0.05, "repetition_penalty": 1.3},
]


def load(kind, model, **settings):
    return kind.from_pretrained(model, dtype=torch.float32, attn_implementation="eager", **settings).eval()


def train(base, config, task, folder):
    model = get_peft_model(base(), LoraConfig(**copy.deepcopy(config) | {"task_type": task}))
    pretend_to_train(model, Adapter(folder.name, config), fuses_qkv=False)
    model.to(torch.bfloat16).save_pretrained(folder, save_embedding_layers=False)
    (folder / "README.md").unlink()
    return PeftModel.from_pretrained(base(), folder).eval()


@torch.no_grad()
def pooled(model, read, output, folder, prompts):
    """`folder` is the adapter's, or None."""
    exact = [read(model, torch.tensor([prompt])) for prompt in prompts]
    rough = copy.deepcopy(model).to(torch.bfloat16)
    errors = [
        read(rough, torch.tensor([prompt])) - values for prompt, values in zip(prompts, exact, strict=True)
    ]
    return {
        "adapter": str(folder.relative_to(DATA)) if folder else "",
        "output": output,
        "tolerance": round(TOLERANCE_IN_NOISES * torch.cat(errors).square().mean().sqrt().item(), 4),
        "values": [rounded(values) for values in exact[:2]],
    }


def scores(model, ids):
    return model(input_ids=ids, use_cache=False).logits[0].float()


def last_state(model, ids):
    return model(input_ids=ids, use_cache=False, output_hidden_states=True).hidden_states[-1][0, -1].float()


def process(logits, prompt, temperature, top_k=0, top_p=1.0, min_p=0.0, repetition_penalty=1.0):
    steps = [transformers.RepetitionPenaltyLogitsProcessor(repetition_penalty)]
    steps += [transformers.TemperatureLogitsWarper(temperature)] if temperature else []
    steps += [transformers.TopKLogitsWarper(top_k)] if top_k else []
    steps += [transformers.TopPLogitsWarper(top_p)] if top_p < 1 else []
    steps += [transformers.MinPLogitsWarper(min_p)] if min_p else []
    return transformers.LogitsProcessorList(steps)(prompt.expand(len(logits), -1), logits).log_softmax(-1)


@torch.no_grad()
def processed(model, sampling, draw):
    """For a prompt at which bf16's noise can't move a token across a filter's edge."""
    noise = measure_noise(model, draw())
    while True:
        prompts = draw()
        for prompt, logits in zip(prompts, model(input_ids=prompts).logits[:, -1], strict=True):
            exact = process(logits[None].clone(), prompt, **sampling)[0]
            shaken = process(logits + 2 * noise * torch.randn(200, len(logits)), prompt, **sampling)
            kept = exact.isfinite()
            if kept.sum() > 2 and (shaken.isfinite() == kept).all():
                spread = sampling.get("repetition_penalty", 1) / (sampling["temperature"] or 1)
                return {
                    "prompt": prompt.tolist(),
                    "sampling": sampling,
                    "tolerance": round(TOLERANCE_IN_NOISES * noise * spread, 4),
                    "tokens": kept.nonzero()[:, 0].tolist(),
                    "logprobs": rounded(exact[kept]),
                }


def make(name):
    seed(f"trainers/{name}")
    tokenizer, rng = make_tokenizer(), random.Random(name)
    prompts = [
        draw_prompts(tokenizer, length, "", rng)[0].tolist() for length in (53, 9, 20, 21, 22, 23, 24, 25)
    ]
    result = {"prompts": prompts[:2], "texts": [tokenizer.decode(prompt) for prompt in prompts[:2]]}
    outputs = result["pooled"] = {"base": pooled(load_model(name), last_state, "vector", None, prompts)}
    for adapter in EMBEDDERS.get(name, []):
        folder = DATA / "adapters" / name / adapter
        outputs[adapter] = pooled(
            PeftModel.from_pretrained(load_model(name), folder).eval(), last_state, "vector", folder, prompts
        )
    for adapter, (labels, config) in CLASSIFIERS[name].items():
        folder = OUT / "adapters" / name / adapter

        def base(labels=labels):
            return load(AutoModelForSequenceClassification, name, num_labels=labels, pad_token_id=PADDING)

        model = train(base, config, "SEQ_CLS", folder)
        outputs[adapter] = pooled(model, scores, "scores", folder, prompts)
        # The tests rely on this: where the config names a padding token, those at the end change nothing.
        padded = scores(model, torch.tensor([[*prompts[0], PADDING, PADDING]]))
        assert torch.allclose(padded, torch.tensor(outputs[adapter]["values"][0]), atol=1e-3)
    if name == "llama":
        folder = OUT / "adapters" / name / "features"
        model = train(lambda: load(AutoModel, name), lora(4, "all-linear"), "FEATURE_EXTRACTION", folder)
        outputs["features"] = pooled(model, last_state, "vector", folder, prompts)
        policy = PeftModel.from_pretrained(load_model(name), DATA / "adapters/llama/r16").eval()
        result["processed"] = [
            processed(policy, each, lambda: draw_prompts(tokenizer, 24, "", rng)) for each in SAMPLINGS
        ]
    (OUT / "outputs" / f"{name}.json").write_text(json.dumps(result, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    prepare()
    for part in ("adapters", "outputs"):
        shutil.rmtree(OUT / part, ignore_errors=True)
        (OUT / part).mkdir(parents=True)
    for each in CLASSIFIERS:
        make(each)
