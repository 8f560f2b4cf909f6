"""Rounds a bf16 Llama to the nearest weights of a format, and saves it in compressed-tensors' layout.

The scales follow that library's rules, with no calibration. The embedding and the head stay in bf16.
"""

import json
import re
import shutil
from abc import ABC, abstractmethod
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bench.common.synthetic import (
    ALL_PROJECTIONS,
    Floats,
    Tensors,
    read_tensors,
    to_bf16,
    to_float,
    write_tensors,
)

Codes = NDArray[np.uint8]

E2M1_VALUES = np.array([sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)], np.float32)
# Without the negative ones and the NaN, which no scale takes.
E4M3_VALUES = np.array([(c % 8 + 8 * (c > 7)) * 2.0 ** (max(c // 8, 1) - 10) for c in range(127)], np.float32)


def grouped(weight: Floats, size: int | None) -> Floats:
    """Rows × groups × inputs. With no size, a row is one group."""
    return weight.reshape(len(weight), -1, size or weight.shape[1])


def scaled(values: Floats, scales: Floats) -> Floats:
    return (values.reshape(*scales.shape, -1) * scales[..., None]).reshape(values.shape)


def two_a_byte(codes: Codes) -> Codes:
    return np.asarray(codes[:, ::2] | codes[:, 1::2] << 4, np.uint8)


def one_a_byte(packed: Codes) -> Codes:
    return np.stack([packed & 15, packed >> 4], axis=-1).reshape(len(packed), -1)


def e2m1_codes(groups: Floats, scales: Floats) -> Codes:
    values = (groups / scales[..., None]).reshape(len(groups), -1)
    sizes, codes = np.abs(values), np.signbit(values).astype(np.uint8) << 3
    for code, midpoint in enumerate((E2M1_VALUES[:7] + E2M1_VALUES[1:8]) / 2):
        codes += sizes >= midpoint if code % 2 else sizes > midpoint  # A tie goes to the even code.
    return two_a_byte(codes)


class Scheme(ABC):
    """A matrix's tensors are named without their module's path."""

    @abstractmethod
    def description(self) -> tuple[str, dict[str, Any]]:
        """Its `format` and `weights` in config.json."""

    @abstractmethod
    def pack(self, weight: Floats, largest: float) -> Tensors:
        """`largest` is the greatest magnitude in this matrix and in those that servers fuse with it."""

    @abstractmethod
    def unpack(self, tensors: Tensors, rows: slice) -> Floats: ...


@dataclass(frozen=True)
class Integers(Scheme):
    """Symmetric, with scales in bf16."""

    bits: int
    group_size: int | None

    def description(self) -> tuple[str, dict[str, Any]]:
        strategy = "group" if self.group_size else "channel"
        weights = {"type": "int", "num_bits": self.bits, "strategy": strategy, "group_size": self.group_size}
        return "pack-quantized", weights

    def pack(self, weight: Floats, largest: float) -> Tensors:
        groups, zero = grouped(weight, self.group_size), 2 ** (self.bits - 1)
        scales = to_bf16(np.maximum(np.abs(groups).max(axis=-1) / (zero - 0.5), 2.0**-100))
        values = np.rint(groups / to_float(scales)[..., None]).reshape(weight.shape)
        codes = np.clip(values + zero, 0, 2 * zero - 1).astype(np.uint8)
        return {
            "weight_packed": (two_a_byte(codes) if self.bits == 4 else codes).view(np.int32),
            "weight_scale": scales,
            "weight_shape": np.array(weight.shape, np.int64),
        }

    def unpack(self, tensors: Tensors, rows: slice) -> Floats:
        packed = tensors["weight_packed"][rows].view(np.uint8)
        values = (one_a_byte(packed) if self.bits == 4 else packed).astype(np.float32) - 2 ** (self.bits - 1)
        return scaled(values, to_float(tensors["weight_scale"][rows]))


class Nvfp4(Scheme):
    def description(self) -> tuple[str, dict[str, Any]]:
        weights = {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16}
        return "nvfp4-pack-quantized", weights | {"scale_dtype": "torch.float8_e4m3fn"}

    def pack(self, weight: Floats, largest: float) -> Tensors:
        groups, overall = grouped(weight, 16), np.array([448 * 6 / largest], np.float32)
        wanted = np.abs(groups).max(axis=-1) / 6 * overall
        scales = np.maximum(np.searchsorted((E4M3_VALUES[:-1] + E4M3_VALUES[1:]) / 2, wanted), 1)
        return {
            "weight_packed": e2m1_codes(groups, E4M3_VALUES[scales] / overall),
            "weight_scale": scales.astype(np.int8),
            "weight_global_scale": overall,
        }

    def unpack(self, tensors: Tensors, rows: slice) -> Floats:
        scales = np.asarray(
            E4M3_VALUES[tensors["weight_scale"][rows]] / tensors["weight_global_scale"], np.float32
        )
        return scaled(E2M1_VALUES[one_a_byte(tensors["weight_packed"][rows])], scales)


class Mxfp4(Scheme):
    def description(self) -> tuple[str, dict[str, Any]]:
        weights = {"type": "float", "num_bits": 4, "strategy": "group", "group_size": 32}
        return "mxfp4-pack-quantized", weights | {"scale_dtype": "torch.uint8"}

    def pack(self, weight: Floats, largest: float) -> Tensors:
        groups = grouped(weight, 32)
        # The power of two that brings a group's largest to between 3.5 and 7. It is then cut off at 6.
        exponents = (np.abs(groups).max(axis=-1).view(np.int32) + (1 << 21)) >> 23
        scales = np.maximum(exponents - 2, 1).astype(np.uint8)
        return {"weight_packed": e2m1_codes(groups, self._powers(scales)), "weight_scale": scales}

    def unpack(self, tensors: Tensors, rows: slice) -> Floats:
        values = E2M1_VALUES[one_a_byte(tensors["weight_packed"][rows])]
        return scaled(values, self._powers(tensors["weight_scale"][rows]))

    @staticmethod
    def _powers(scales: Codes) -> Floats:
        return np.asarray(np.ldexp(np.float32(1), scales.astype(np.int32) - 127))


SCHEMES: dict[str, Scheme] = {
    "int8": Integers(8, None),
    "int4": Integers(4, 128),
    "int4-64": Integers(4, 64),
    "int4-32": Integers(4, 32),
    "nvfp4": Nvfp4(),
    "mxfp4": Mxfp4(),
}
TITLES = {
    "bf16": "bf16",
    "fp8": "FP8 at load",
    "nf4": "NF4 at load",
    "int8": "INT8 by channel",
    "int4": "INT4 (groups of 128)",
    "int4-64": "INT4 (groups of 64)",
    "int4-32": "INT4 (groups of 32)",
    "nvfp4": "NVFP4",
    "mxfp4": "MXFP4",
}


def at_load(packing: str | None) -> str:
    """The `quantization` in nodes.yaml, which a checkpoint doesn't need."""
    return packing if packing in ("nf4", "fp8") else "none"


def quantization_config(scheme: Scheme) -> dict[str, Any]:
    layout, weights = scheme.description()
    group = {
        "targets": ["Linear"],
        "format": layout,
        "weights": weights | {"symmetric": True, "dynamic": False},
        "input_activations": None,
        "output_activations": None,
    }
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": layout,
        "config_groups": {"group_0": group},
        "ignore": ["lm_head"],
        "kv_cache_scheme": None,
    }


def write_checkpoint(model: Path, scheme: Scheme, folder: Path) -> None:
    def fused(module: str) -> str:
        return re.sub(r"[kv]_proj$", "q_proj", module).replace("up_proj", "gate_proj")

    tensors = read_tensors(model / "model.safetensors")
    modules = [name.removesuffix(".weight") for name in tensors]
    modules = [module for module in modules if module.endswith(ALL_PROJECTIONS)]
    largest: dict[str, float] = defaultdict(float)
    for module in modules:
        own = float(np.abs(to_float(tensors[f"{module}.weight"])).max())
        largest[fused(module)] = max(largest[fused(module)], own)
    for module in modules:
        packed = scheme.pack(to_float(tensors.pop(f"{module}.weight")), largest[fused(module)])
        tensors |= {f"{module}.{name}": tensor for name, tensor in packed.items()}

    folder.mkdir(parents=True, exist_ok=True)
    for file in model.glob("*.json"):
        shutil.copyfile(file, folder / file.name)
    config = json.loads((model / "config.json").read_text())
    config["quantization_config"] = quantization_config(scheme)
    (folder / "config.json").write_text(json.dumps(config, indent=1))
    # The widest types come first, so that every tensor is aligned.
    write_tensors(folder / "model.safetensors", dict(sorted(tensors.items(), key=lambda t: -t[1].itemsize)))


def matrix_tensors(tensors: Tensors, module: str) -> Tensors:
    return {name.rpartition(".")[2]: t for name, t in tensors.items() if name.rpartition(".")[0] == module}
