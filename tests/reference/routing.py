"""Keeps near ties in routing out of the recorded answers.

Where two experts score nearly alike, rounding decides between them, and either answer is right. No tolerance
is widened for that. Instead prompts are grown word by word, and kept only while every choice, of every token
in every layer, wins by MARGIN_IN_NOISES times what bf16 moves a router's scores.
"""

import copy

import torch

MARGIN_IN_NOISES = 5


def in_bf16(model):
    rounded = copy.deepcopy(model)
    for tensor in rounded.parameters():  # not the buffers: RoPE's frequencies stay in fp32
        tensor.data = tensor.data.bfloat16()
    return rounded


def routers_of(model):
    return [module for module in model.modules() if type(module).__name__.endswith("Router")]


@torch.no_grad()
def router_scores(model, sequences):
    """[sequence, layer, token, expert], about each token's mean."""
    scores = []

    def record(router, _, outputs):
        values = outputs[0].float().reshape(*sequences.shape, -1)
        scores.append(values.log() if type(router).__name__.startswith("Gemma4") else values)

    hooks = [router.register_forward_hook(record) for router in routers_of(model)]
    model(input_ids=sequences, use_cache=False)
    for hook in hooks:
        hook.remove()
    stacked = torch.stack(scores, dim=1)
    return stacked - stacked.mean(-1, keepdim=True)


class ClearRouting:
    """Tells which sequences have no near tie. Without experts, all."""

    def __init__(self, model, sample):
        self.model = model
        self.has_experts = bool(routers_of(model))
        if not self.has_experts:
            return
        config = model.config.get_text_config()
        self.chosen = getattr(config, "top_k_experts", None) or config.num_experts_per_tok
        moved = (router_scores(in_bf16(model), sample) - router_scores(model, sample)).abs()
        # Each layer's standard deviation, from the median, which the sample's own ties don't move.
        self.noise = moved.transpose(0, 1).flatten(1).median(dim=1).values / 0.6745

    def __call__(self, sequences):
        if not self.has_experts:
            return torch.ones(len(sequences), dtype=torch.bool)
        best = router_scores(self.model, sequences).topk(self.chosen + 1).values
        return (best[..., -2] - best[..., -1] > MARGIN_IN_NOISES * self.noise[:, None]).flatten(1).all(dim=1)

    def grow_prompts(self, tokenizer, words, length, count, rng):
        """Prompts of `length` tokens that survive being turned into text and back."""
        prompts = [[]]
        for size in range(1, length + 1):
            grown = []
            while not grown:
                # A prompt's last word may reach past `size`, and is checked as it comes into view.
                longer = [prompt + tokenizer.encode(" " + rng.choice(words)) if len(prompt) < size else prompt
                          for prompt in rng.choices(prompts, k=count)]  # fmt: skip
                clear = self(torch.tensor([prompt[:size] for prompt in longer]))
                grown = [prompt for prompt, keep in zip(longer, clear, strict=True) if keep]
                if not grown and all(len(prompt) >= size for prompt in prompts):
                    return self.grow_prompts(tokenizer, words, length, count, rng)
            prompts = grown
        cut = [prompt[:length] for prompt in prompts]
        kept = [prompt for prompt in cut if tokenizer.encode(tokenizer.decode(prompt)) == prompt]
        return torch.tensor(kept) if kept else self.grow_prompts(tokenizer, words, length, count, rng)
