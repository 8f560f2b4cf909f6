"""An adapter in memory, as the two files that PEFT would save."""

import json
import struct
from collections.abc import Mapping
from typing import Any

from . import _native
from ._errors import InvalidError


def files_of(adapter: Any, config: Any, peft_name: str | None) -> list[dict[str, Any]]:
    if not isinstance(adapter, Mapping):
        adapter, own_config = _from_peft(adapter, peft_name)
        config = own_config if config is None else config
    elif peft_name is not None:
        raise InvalidError("peft_name goes with a model, not with a dict of arrays", "peft_name")
    if config is None:
        raise InvalidError("a dict of arrays needs `config`: a LoraConfig, or the same as a dict", "config")
    return [
        {"name": "adapter_config.json", "bytes": _config_file(config)},
        {"name": "adapter_model.safetensors", "bytes": _safetensors(adapter)},
    ]


def _from_peft(model: Any, name: str | None) -> tuple[Mapping[str, Any], Any]:
    while not hasattr(model, "peft_config"):
        if not hasattr(model, "module"):  # as DistributedDataParallel has
            kind = type(model).__name__
            raise InvalidError(f"push a PEFT model, a dict of arrays or a folder, not {kind}", "adapter")
        model = model.module
    if name is None and len(model.peft_config) == 1:
        (name,) = model.peft_config
    if name not in model.peft_config:
        names = ", ".join(model.peft_config)
        raise InvalidError(f"peft_name must be one of the model's adapters: {names}", "peft_name")

    # Whoever has such a model has PEFT.
    from peft import get_peft_model_state_dict

    return get_peft_model_state_dict(model, adapter_name=name), model.peft_config[name]


def _config_file(config: Any) -> bytes:
    fields = config.to_dict() if hasattr(config, "to_dict") else config
    try:
        # PEFT keeps names in sets, whose order would change the fingerprint from run to run.
        return json.dumps(dict(fields), default=sorted).encode()
    except (TypeError, ValueError) as error:
        raise InvalidError(f"config can't be written as a JSON object: {error}", "config") from None


def _describe(key: str, array: Any) -> tuple[str, list[int], bytes]:
    if hasattr(array, "full_tensor"):
        raise InvalidError(f"{key} is sharded; gather it with full_tensor() on every rank", "adapter")
    if hasattr(array, "detach"):  # PyTorch's
        array = array.detach().cpu().contiguous()
    elif hasattr(array, "__array__"):
        array = array.__array__()
    # NumPy can't export the bfloat16 of JAX and ml_dtypes, but it can the same bits as another type.
    dtype = getattr(array, "dtype", type(array).__name__)
    disguised = str(dtype) == "bfloat16"
    try:
        kind, shape, data = _native.describe_array(array.view("float16") if disguised else array)
    except TypeError:
        kind = None
    if kind is None:
        raise InvalidError(f"{key} is {dtype}, not an array of float32, float16 or bfloat16", "adapter")
    return "BF16" if disguised else kind, shape, data


def _safetensors(arrays: Mapping[str, Any]) -> bytes:
    header = {}
    parts = []
    end = 0
    for key, array in arrays.items():
        kind, shape, data = _describe(key, array)
        header[key] = {"dtype": kind, "shape": shape, "data_offsets": [end, end + len(data)]}
        parts.append(data)
        end += len(data)
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return b"".join([struct.pack("<Q", len(text)), text, *parts])
