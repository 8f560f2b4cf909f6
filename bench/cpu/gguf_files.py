"""The synthetic model and adapters in llama.cpp's format, still in bf16."""

from pathlib import Path

import gguf
import numpy as np

from bench.common.synthetic import END_TOKEN, Bf16, read_adapter, read_tensors, to_float, vocabulary
from bench.cpu.workload import RANK, SHAPE

NAMES = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, SHAPE.layers)


def add_tensor(
    writer: gguf.GGUFWriter, module: str, suffix: str, tensor: Bf16, has_output_rows: bool
) -> None:
    name = f"{NAMES.get_name(module)}.{suffix}"
    if tensor.ndim == 1:
        writer.add_tensor(name, to_float(tensor))
        return
    if has_output_rows and module.endswith(("q_proj", "k_proj")):
        # llama.cpp rotates neighbouring elements of a head, where transformers pairs its two halves.
        tensor = (
            tensor.reshape(-1, 2, SHAPE.head_size // 2, tensor.shape[1]).swapaxes(1, 2).reshape(tensor.shape)
        )
    writer.add_tensor(name, np.array(tensor).view(np.uint8), raw_dtype=gguf.GGMLQuantizationType.BF16)


def finish(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def convert_model(folder: Path) -> Path:
    path = folder.with_suffix(".gguf")
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(SHAPE.layers)
    writer.add_context_length(SHAPE.context)
    writer.add_embedding_length(SHAPE.hidden)
    writer.add_feed_forward_length(SHAPE.intermediate)
    writer.add_head_count(SHAPE.heads)
    writer.add_head_count_kv(SHAPE.kv_heads)
    writer.add_layer_norm_rms_eps(SHAPE.epsilon)
    writer.add_rope_freq_base(SHAPE.rope_theta)

    tokens, merges = vocabulary(SHAPE.vocab)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens)
    writer.add_token_merges(merges)
    writer.add_bos_token_id(tokens.index(END_TOKEN))
    writer.add_eos_token_id(tokens.index(END_TOKEN))

    for name, tensor in read_tensors(folder / "model.safetensors").items():
        add_tensor(writer, name.removesuffix(".weight"), "weight", tensor, has_output_rows=True)
    finish(writer)
    return path


def convert_adapter(folder: Path) -> Path:
    path = folder.with_suffix(".gguf")
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", RANK)
    for name, tensor in read_adapter(folder).items():
        module, half, _ = name.rsplit(".", 2)
        add_tensor(writer, module, f"weight.{half.lower()}", tensor, has_output_rows=half == "lora_B")
    finish(writer)
    return path
