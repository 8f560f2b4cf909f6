"""Seeded random Llama models and PEFT adapters of real shapes, as folders that any server loads."""

import itertools
import json
import math
import string
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Bf16 = NDArray[np.uint16]
Tensors = dict[str, NDArray[Any]]

# NumPy has neither bf16 nor E4M3, so uint16 and int8 hold their bits.
NUMPY_TYPES = {
    "BF16": "uint16",
    "F8_E4M3": "int8",
    "F32": "float32",
    "U8": "uint8",
    "I32": "int32",
    "I64": "int64",
}
STORED_TYPES = {held: stored for stored, held in NUMPY_TYPES.items()}

ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj")
ALL_PROJECTIONS = (*ATTENTION, "gate_proj", "up_proj", "down_proj")
# Ids below this are single bytes and the end token. Their rows are zero, so greedy answers are plain text.
FIRST_WORD = 257
END_TOKEN = "<|end|>"


@dataclass(frozen=True)
class Shape:
    layers: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    vocab: int
    tied: bool
    rope_theta: float
    context: int = 8192
    epsilon: float = 1e-5

    @property
    def head_size(self) -> int:
        return self.hidden // self.heads

    def projections(self) -> Iterator[tuple[str, int, int]]:
        """Each linear layer's path, outputs and inputs."""
        kv = self.kv_heads * self.head_size
        wide = (self.intermediate, self.hidden)
        sizes = [
            (self.hidden,) * 2,
            (kv, self.hidden),
            (kv, self.hidden),
            (self.hidden,) * 2,
            wide,
            wide,
            wide[::-1],
        ]
        for layer in range(self.layers):
            for name, (outputs, inputs) in zip(ALL_PROJECTIONS, sizes, strict=True):
                yield (
                    f"model.layers.{layer}.{'self_attn' if name in ATTENTION else 'mlp'}.{name}",
                    outputs,
                    inputs,
                )

    def layer_parameters(self) -> int:
        return sum(outputs * inputs for _, outputs, inputs in self.projections())


SMOLLM2_135M = Shape(30, 576, 1536, 9, 3, 49152, tied=True, rope_theta=1e5)
LLAMA32_1B = Shape(16, 2048, 8192, 32, 8, 128256, tied=True, rope_theta=5e5)
LLAMA3_8B = Shape(32, 4096, 14336, 32, 8, 128256, tied=False, rope_theta=5e5)


def to_bf16(values: Floats) -> Bf16:
    bits = values.view(np.uint32)
    return ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).astype(np.uint16)


def to_float(values: Bf16) -> Floats:
    return np.asarray(np.left_shift(values, 16, dtype=np.uint32)).view(np.float32)


def write_tensors(path: Path, tensors: Tensors) -> None:
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name, tensor in tensors.items():
        header[name] = {
            "dtype": STORED_TYPES[tensor.dtype.name],
            "shape": tensor.shape,
            "data_offsets": [offset, offset + tensor.nbytes],
        }
        offset += tensor.nbytes
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for tensor in tensors.values():
            file.write(tensor.data)


def read_tensors(path: Path) -> Tensors:
    """Maps a safetensors file."""
    content = np.memmap(path, np.uint8, "r")
    start = 8 + struct.unpack("<Q", content[:8].tobytes())[0]
    header = json.loads(content[8:start].tobytes())
    header.pop("__metadata__", None)
    return {
        name: content[start:][slice(*entry["data_offsets"])]
        .view(NUMPY_TYPES[entry["dtype"]])
        .reshape(entry["shape"])
        for name, entry in header.items()
    }


def random_matrix(rng: np.random.Generator, outputs: int, inputs: int, gain: float = 1) -> Bf16:
    """Its outputs are about `gain` times as large as its inputs."""
    values = rng.random((outputs, inputs), np.float32)
    values -= 0.5
    values *= gain * math.sqrt(12 / inputs)
    return to_bf16(values)


def random_table(rng: np.random.Generator, shape: Shape) -> Bf16:
    table = random_matrix(rng, shape.vocab, shape.hidden)
    table[:FIRST_WORD] = 0
    return table


def vocabulary(size: int) -> tuple[list[str], list[str]]:
    """The tokens and merges of a byte-level BPE whose words are all the short runs of letters."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    single_bytes = [chr(code) for code in [*printable, *range(256, 512 - len(printable))]]
    runs = (
        "".join(run)
        for n in itertools.count(2)
        for run in itertools.product(string.ascii_lowercase, repeat=n)
    )
    words = list(itertools.islice(runs, size - FIRST_WORD))
    return [*single_bytes, END_TOKEN, *words], [f"{word[:-1]} {word[-1]}" for word in words]


def write_description(folder: Path, shape: Shape) -> None:
    """All of a model's folder but its weights."""
    tokens, merges = vocabulary(shape.vocab)
    end = tokens.index(END_TOKEN)
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    files = {
        "config.json": {
            "architectures": ["LlamaForCausalLM"],
            "model_type": "llama",
            "hidden_act": "silu",
            "hidden_size": shape.hidden,
            "intermediate_size": shape.intermediate,
            "num_hidden_layers": shape.layers,
            "num_attention_heads": shape.heads,
            "num_key_value_heads": shape.kv_heads,
            "vocab_size": shape.vocab,
            "max_position_embeddings": shape.context,
            "rms_norm_eps": shape.epsilon,
            "rope_theta": shape.rope_theta,
            "tie_word_embeddings": shape.tied,
            "torch_dtype": "bfloat16",
            "bos_token_id": end,
            "eos_token_id": end,
        },
        "tokenizer.json": {
            "version": "1.0",
            "added_tokens": [{"id": end, "content": END_TOKEN, "special": True, **flags}],
            "pre_tokenizer": byte_level,
            "decoder": byte_level,
            "model": {
                "type": "BPE",
                "vocab": {token: id for id, token in enumerate(tokens)},
                "merges": merges,
            },
        },
        "tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": END_TOKEN},
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))


def write_model(folder: Path, shape: Shape, seed: int = 0) -> None:
    rng = np.random.default_rng(seed)
    ones = to_bf16(np.ones(shape.hidden, np.float32))
    tensors = {"model.embed_tokens.weight": random_table(rng, shape), "model.norm.weight": ones}
    if not shape.tied:
        tensors["lm_head.weight"] = random_table(rng, shape)
    for layer in range(shape.layers):
        for norm in ("input_layernorm", "post_attention_layernorm"):
            tensors[f"model.layers.{layer}.{norm}.weight"] = ones
    for path, outputs, inputs in shape.projections():
        # Weak attention keeps the positions from all drifting to one answer.
        tensors[f"{path}.weight"] = random_matrix(rng, outputs, inputs, 0.2 if path.endswith("o_proj") else 1)
    write_description(folder, shape)
    write_tensors(folder / "model.safetensors", tensors)


def write_adapter(
    folder: Path,
    shape: Shape,
    seed: int,
    rank: int = 16,
    targets: Sequence[str] = ALL_PROJECTIONS,
    dora: bool = False,
    own_head: bool = False,
) -> None:
    """lora_alpha equals the rank, so the update is B A as it stands."""
    rng = np.random.default_rng([1, seed])
    tensors = {}
    for path, outputs, inputs in shape.projections():
        if not path.endswith(tuple(targets)):
            continue
        size = 0.2 if path.endswith("o_proj") else 1
        tensors[f"{path}.lora_A.weight"] = random_matrix(rng, rank, inputs)
        tensors[f"{path}.lora_B.weight"] = random_matrix(rng, outputs, rank, 0.3 * size)
        if dora:
            tensors[f"{path}.lora_magnitude_vector"] = to_bf16(
                rng.uniform(0.7 * size, 1.3 * size, outputs).astype(np.float32)
            )
    if own_head:
        tensors["lm_head.weight"] = random_table(rng, shape)
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "r": rank,
        "lora_alpha": rank,
        "target_modules": list(targets),
        "use_dora": dora,
        "modules_to_save": ["lm_head"] if own_head else None,
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps(config))
    write_tensors(
        folder / "adapter_model.safetensors", {f"base_model.model.{k}": v for k, v in tensors.items()}
    )


def read_adapter(folder: Path) -> dict[str, Bf16]:
    tensors = read_tensors(folder / "adapter_model.safetensors")
    return {name.removeprefix("base_model.model."): tensor for name, tensor in tensors.items()}
