"""What transformers and PEFT answer in fp32, and how far bf16 may stray from that.

A model's `noise` is the root mean square by which its log-probabilities move when PyTorch runs it in bf16,
which rounds the weights and every activation. Troupe rounds no more than that. One log-probability may be
off by TOLERANCE_IN_NOISES times the noise; nothing here looks at Troupe's own output.
"""

import random

import torch
from routing import ClearRouting, in_bf16
from tiny_tokenizer import CORPUS

TOLERANCE_IN_NOISES = 6
LEAST_EFFECT_IN_TOLERANCES = 5
NEW_TOKENS = 8
ALTERNATIVES = 3
CANDIDATES = 16
# Long prompts share two pages and more, so a prefix cache that mixed up adapters would be caught.
OPENING = CORPUS[: CORPUS.index(" and all of them")]


def vocab_of(model):
    return model.config.get_text_config().vocab_size


def draw_prompts(tokenizer, length, mention, rng):
    """Prompts of `length` tokens that survive being turned into text and back."""
    prompts = []
    while len(prompts) < CANDIDATES:
        words = [" " + word for word in rng.choices(CORPUS.split(), k=length)]
        if length > 40:
            words[:2] = [OPENING, mention, words[0], mention, words[1]]
        prompt = tokenizer.encode("".join(words))[:length]
        if tokenizer.encode(tokenizer.decode(prompt)) == prompt:
            prompts.append(prompt)
    return torch.tensor(prompts)


@torch.no_grad()
def logprobs(model, sequences):
    return model(input_ids=sequences, use_cache=False).logits.float().log_softmax(-1)


def measure_noise(model, prompts):
    return (logprobs(in_bf16(model), prompts) - logprobs(model, prompts)).square().mean().sqrt().item()


def score_prompt(model, prompt):
    prompt = torch.as_tensor(prompt)
    return logprobs(model, prompt[None])[0, :-1].gather(1, prompt[1:, None])[:, 0]


def continue_clearly(model, prompts, margin, routing):
    """Continues greedily one of the prompts whose every choice wins by `margin`, if there is one.

    Each token comes from a whole forward pass, so LongRoPE's switch applies to every position.
    """
    sequences, history = prompts, []
    for _ in range(NEW_TOKENS):
        history.append(logprobs(model, sequences)[:, -1])
        best = history[-1].topk(2)
        clear = (best.values[:, 0] - best.values[:, 1] > margin) & (best.indices[:, 0] != 0)  # 0 is EOS
        clear &= routing(sequences)
        if not clear.any():
            return None
        sequences = torch.cat([sequences, best.indices[:, :1]], dim=1)[clear]
        history = [step[clear] for step in history]
    return sequences[0].tolist(), torch.stack([step[0] for step in history])


def rounded(values):
    return [round(value, 4) for value in values.tolist()]


def make_case(model, tokenizer, length, draw, tolerance, routing):
    found = None
    while not found:
        found = continue_clearly(model, draw(length), tolerance, routing)
    prompt, tokens = found[0][:length], found[0][length:]
    top = found[1].topk(ALTERNATIVES)
    return {
        "text": tokenizer.decode(prompt),
        "prompt": prompt,
        "prompt_logprobs": rounded(score_prompt(model, prompt)),
        "completion": tokenizer.decode(tokens),
        "tokens": tokens,
        "logprobs": rounded(top.values[:, 0]),
        "top_tokens": top.indices.tolist(),
        "top_logprobs": [rounded(step) for step in top.values],
    }


def make_answers(model, tokenizer, lengths, mention=""):
    rng = random.Random(torch.initial_seed())
    sample = draw_prompts(tokenizer, lengths[0], mention, rng)[:4]
    routing = ClearRouting(model, sample)

    def draw(length):
        if routing.has_experts:
            return routing.grow_prompts(tokenizer, CORPUS.split(), length, 3 * CANDIDATES, rng)
        return draw_prompts(tokenizer, length, mention, rng)

    if routing.has_experts:
        sample = torch.cat([draw(lengths[0])[:1] for _ in sample])
    noise = measure_noise(model, sample)
    tolerance = TOLERANCE_IN_NOISES * noise
    return {
        "vocab": vocab_of(model),
        "noise": round(noise, 4),
        "tolerance": round(tolerance, 4),
        "cases": [make_case(model, tokenizer, length, draw, tolerance, routing) for length in lengths],
    }


def distance(answers, other):
    """The most that `other` differs on the first prompt, up to a token that it lacks, in tolerances."""
    case = answers["cases"][0]
    known = [token < vocab_of(other) for token in case["prompt"]] + [False]
    scores = score_prompt(other, case["prompt"][: known.index(False)])
    expected = torch.tensor(case["prompt_logprobs"][: len(scores)])
    return (scores - expected).abs().max().item() / answers["tolerance"]
