"""Checks a server's greedy answers against a synthetic model run in NumPy."""

import math
from pathlib import Path

import numpy as np

from bench.common.checkpoints import SCHEMES, matrix_tensors
from bench.common.synthetic import Floats, Shape, Tensors, read_adapter, read_tensors, to_bf16, to_float

Q4_0 = "q4_0"  # llama.cpp's
NF4_VALUES = np.array(
    [-1, -0.6961928, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.09105004, 0]
    + [0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1],
    np.float32,
)


def quantised(weight: Floats, packing: str) -> Floats:
    """The nearest weights in "nf4" or "fp8", with a scale for each block of 64."""
    blocks = weight.reshape(-1, 64)
    scales = np.abs(blocks).max(axis=1, keepdims=True) / (1 if packing == "nf4" else 448)
    values = blocks * (1 / scales)
    if packing == "nf4":
        codes = np.zeros(values.shape, np.uint8)
        for midpoint in (NF4_VALUES[:-1] + NF4_VALUES[1:]) / 2:
            codes += values > midpoint
        values = NF4_VALUES[codes]
    else:
        spacing = np.ldexp(np.float32(1), np.maximum(np.frexp(values)[1], -5) - 4)
        values = np.round(values / spacing) * spacing
    return np.reshape(values * scales, weight.shape)


def in_q4_0(weight: Floats) -> Floats:
    """In each block of 32, the weight of the greatest magnitude becomes -8 times the scale."""
    blocks = weight.reshape(-1, 32)
    scales = np.take_along_axis(blocks, np.abs(blocks).argmax(axis=1, keepdims=True), axis=1) / -8
    values = np.minimum(np.trunc(blocks * (1 / scales) + 8.5), 15) - 8
    return np.reshape(values * scales.astype(np.float16), weight.shape)


def in_q8_0(x: Floats) -> Floats:
    """What llama.cpp makes of the inputs of a product with Q4_0."""
    blocks = x.reshape(-1, 32)
    scales = np.abs(blocks).max(axis=1, keepdims=True) / 127
    return np.reshape(np.rint(blocks / scales) * scales, x.shape)


class Reference:
    def __init__(
        self,
        model: Path,
        shape: Shape,
        adapter: Path | None = None,
        rounded: bool = False,
        packing: str | None = None,
    ) -> None:
        """With `rounded`, every linear layer reads and writes bf16, and one in Q4_0 reads 8 bits.

        `model` is in bf16, unless `packing` is one of SCHEMES: then it is that checkpoint.
        """
        self.packing = packing
        self.shape = shape
        self.rounded = rounded
        self.tensors = read_tensors(model / "model.safetensors") | (read_adapter(adapter) if adapter else {})
        self.tensors.setdefault("lm_head.weight", self.tensors["model.embed_tokens.weight"])

    def shortfalls(self, prompt: list[int], answer: list[int]) -> Floats:
        """How far the logit of each of the answer's tokens lies below the best one."""
        logits = self.logits(prompt, answer)
        return np.asarray(logits.max(axis=1) - logits[np.arange(len(answer)), answer])

    def logits(self, prompt: list[int], answer: list[int]) -> Floats:
        """A row for each of the answer's tokens, given all before it."""
        x = to_float(self.tensors["model.embed_tokens.weight"][prompt + answer[:-1]])
        for layer in (f"model.layers.{index}" for index in range(self.shape.layers)):
            x = x + self._attention(f"{layer}.self_attn", self._norm(f"{layer}.input_layernorm", x))
            normed = self._norm(f"{layer}.post_attention_layernorm", x)
            gate, up = (self._linear(f"{layer}.mlp.{name}_proj", normed) for name in ("gate", "up"))
            x = x + self._linear(f"{layer}.mlp.down_proj", gate / (1 + np.exp(-gate)) * up)
        return self._linear("lm_head", self._norm("model.norm", x[-len(answer) :]))

    def _stored(self, x: Floats) -> Floats:
        return to_float(to_bf16(x)) if self.rounded else x

    def _norm(self, path: str, x: Floats) -> Floats:
        size = np.sqrt((x * x).mean(axis=1, keepdims=True) + self.shape.epsilon)
        return np.asarray(x / size * to_float(self.tensors[f"{path}.weight"]))

    def _linear(self, path: str, x: Floats) -> Floats:
        """Widens a few rows of the weights at a time, so that they stay in the processor's cache."""
        x = in_q8_0(x) if self.rounded and self.packing == Q4_0 and path != "lm_head" else self._stored(x)
        matrix = matrix_tensors(self.tensors, path)
        outputs, inputs = len(matrix["weight" if "weight" in matrix else "weight_packed"]), x.shape[1]
        result = np.empty((len(x), outputs), np.float32)
        count = max(256, 2**18 // inputs)
        for rows in (slice(first, first + count) for first in range(0, outputs, count)):
            np.matmul(x, self._weight(path, matrix, rows).T, out=result[:, rows])
        return self._stored(result)

    def _base_weight(self, path: str, matrix: Tensors, rows: slice) -> Floats:
        if not self.packing or path == "lm_head":
            return to_float(matrix["weight"][rows])
        if self.packing in SCHEMES:
            return SCHEMES[self.packing].unpack(matrix, rows)
        weight = to_float(matrix["weight"][rows])
        return in_q4_0(weight) if self.packing == Q4_0 else quantised(weight, self.packing)

    def _weight(self, path: str, matrix: Tensors, rows: slice) -> Floats:
        weight = self._base_weight(path, matrix, rows)
        if (lora_b := self.tensors.get(f"{path}.lora_B.weight")) is not None:
            weight += to_float(lora_b[rows]) @ to_float(self.tensors[f"{path}.lora_A.weight"])
        if (magnitude := self.tensors.get(f"{path}.lora_magnitude_vector")) is not None:
            weight *= (to_float(magnitude[rows]) / np.linalg.norm(weight, axis=1))[:, None]
        return weight

    def _attention(self, path: str, x: Floats) -> Floats:
        shape, count = self.shape, len(x)
        half = shape.head_size // 2
        angles = np.outer(np.arange(count), shape.rope_theta ** (-np.arange(half) / half)).astype(np.float32)
        cos, sin = np.cos(angles), np.sin(angles)

        def heads(name: str) -> Floats:
            rows = (
                self._linear(f"{path}.{name}_proj", x).reshape(count, -1, shape.head_size).transpose(1, 0, 2)
            )
            return rows.repeat(shape.heads // len(rows), axis=0)

        def rotated(rows: Floats) -> Floats:
            low, high = rows[..., :half], rows[..., half:]
            return np.concatenate([low * cos - high * sin, high * cos + low * sin], axis=-1)

        causal = np.tri(count, dtype=np.float32)

        def mixed(queries: Floats, keys: Floats, values: Floats) -> Floats:
            scores = rotated(queries) / math.sqrt(shape.head_size) @ rotated(keys).T
            scores -= scores.max(axis=1, keepdims=True)
            weights = np.exp(scores, out=scores)
            weights *= causal
            return np.asarray(weights @ values / weights.sum(axis=1, keepdims=True))

        return self._linear(f"{path}.o_proj", np.hstack(list(map(mixed, heads("q"), heads("k"), heads("v")))))


def rounding_tolerance(model: Path, shape: Shape, tokens: list[int], packing: str | None = None) -> float:
    """The most that rounded activations can cost a token: the largest error, on its logit and on the best."""
    exact, rounded = (
        Reference(model, shape, rounded=r, packing=packing).logits(tokens[:1], tokens[1:])
        for r in (False, True)
    )
    return 2 * float(np.abs(exact - rounded).max())
