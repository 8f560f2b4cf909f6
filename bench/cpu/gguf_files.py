"""The synthetic model and adapters in llama.cpp's format: in bf16, or with the layers in Q4_0."""

from functools import cache
from pathlib import Path

import gguf
import numpy as np

from bench.common.synthetic import (
    ALL_PROJECTIONS,
    END_TOKEN,
    Bf16,
    Shape,
    read_adapter,
    read_tensors,
    to_float,
    vocabulary,
)
from bench.cpu.cases import RANK

tensor_names = cache(gguf.get_tensor_name_map)


def add_tensor(
    writer: gguf.GGUFWriter,
    shape: Shape,
    module: str,
    suffix: str,
    tensor: Bf16,
    has_output_rows: bool,
    q4_0: bool = False,
) -> None:
    name = f"{tensor_names(gguf.MODEL_ARCH.LLAMA, shape.layers).get_name(module)}.{suffix}"
    if tensor.ndim == 1:
        writer.add_tensor(name, to_float(tensor))
        return
    if has_output_rows and module.endswith(("q_proj", "k_proj")):
        # llama.cpp rotates neighbouring elements of a head, where transformers pairs its two halves.
        tensor = (
            tensor.reshape(-1, 2, shape.head_size // 2, tensor.shape[1]).swapaxes(1, 2).reshape(tensor.shape)
        )
    types = gguf.GGMLQuantizationType
    if q4_0 and module.endswith(ALL_PROJECTIONS):
        writer.add_tensor(name, gguf.quantize(to_float(tensor), types.Q4_0), raw_dtype=types.Q4_0)
    else:
        writer.add_tensor(name, np.asarray(tensor).view(np.uint8), raw_dtype=types.BF16)


def finish(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_model(folder: Path, shape: Shape, path: Path, q4_0: bool = False) -> None:
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(shape.layers)
    writer.add_context_length(shape.context)
    writer.add_embedding_length(shape.hidden)
    writer.add_feed_forward_length(shape.intermediate)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_layer_norm_rms_eps(shape.epsilon)
    writer.add_rope_freq_base(shape.rope_theta)

    tokens, merges = vocabulary(shape.vocab)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens)
    writer.add_token_merges(merges)
    writer.add_bos_token_id(tokens.index(END_TOKEN))
    writer.add_eos_token_id(tokens.index(END_TOKEN))

    for name, tensor in read_tensors(folder / "model.safetensors").items():
        add_tensor(
            writer, shape, name.removesuffix(".weight"), "weight", tensor, has_output_rows=True, q4_0=q4_0
        )
    finish(writer)


def write_adapter(folder: Path, shape: Shape, path: Path) -> None:
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", RANK)
    for name, tensor in read_adapter(folder).items():
        module, half, _ = name.rsplit(".", 2)
        add_tensor(writer, shape, module, f"weight.{half.lower()}", tensor, has_output_rows=half == "lora_B")
    finish(writer)
