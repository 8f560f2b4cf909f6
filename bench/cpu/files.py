"""A shape's model and adapters. Each file is made once, under the user's cache folder."""

import hashlib
import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from bench.common import synthetic
from bench.common.checkpoints import SCHEMES, write_checkpoint
from bench.common.reference import Q4_0, rounding_tolerance
from bench.common.report import progress
from bench.cpu import gguf_files
from bench.cpu.cases import DORA_NAMES, OWN_HEAD_NAMES, PLAIN_NAMES, RANK

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "troupe" / "bench"


def made(path: Path, write: Callable[[Path], None], slow: bool) -> Path:
    """It gets its name only when it is whole, so an interrupted run leaves nothing wrong."""
    if not path.exists():
        if slow:
            progress(f"making {path}")
        unfinished = path.with_name(f"{path.name}.unfinished")
        path.parent.mkdir(parents=True, exist_ok=True)
        shutil.rmtree(unfinished, ignore_errors=True)
        write(unfinished)
        unfinished.rename(path)
    return path


@dataclass(frozen=True)
class Files:
    shape: synthetic.Shape

    @property
    def folder(self) -> Path:
        recipe = hashlib.sha256(repr((self.shape, RANK)).encode()).hexdigest()[:8]
        return CACHE / "models" / f"{self.shape.layers}x{self.shape.hidden}-{recipe}"

    def model(self, packing: str | None = None) -> Path:
        """In bf16, unless the packing is one that comes as a checkpoint."""
        if packing and packing in SCHEMES:
            return self._made(f"model-{packing}", partial(write_checkpoint, self.model(), SCHEMES[packing]))
        return self._made("model", partial(synthetic.write_model, shape=self.shape))

    def adapter(self, name: str) -> Path:
        seed = (PLAIN_NAMES + DORA_NAMES + OWN_HEAD_NAMES).index(name)
        dora, own_head = name in DORA_NAMES, name in OWN_HEAD_NAMES
        return self._made(
            name,
            lambda path: synthetic.write_adapter(path, self.shape, seed, RANK, dora=dora, own_head=own_head),
        )

    def gguf_model(self, packing: str | None = None) -> Path:
        write = partial(gguf_files.write_model, self.model(), self.shape, q4_0=packing == Q4_0)
        return self._made(f"model-{packing}.gguf" if packing else "model.gguf", write)

    def gguf_adapter(self, name: str) -> Path:
        return self._made(f"{name}.gguf", partial(gguf_files.write_adapter, self.adapter(name), self.shape))

    def tolerance(self, packing: str | None = None) -> float:
        """How far below the best logit a right token may lie. Only Q4_0 rounds its inputs more than bf16."""
        packing = packing if packing == Q4_0 else None

        def write(path: Path) -> None:
            tokens = np.random.default_rng(0).integers(synthetic.FIRST_WORD, self.shape.vocab, 64).tolist()
            path.write_text(str(rounding_tolerance(self.model(), self.shape, tokens, packing)))

        return float(self._made(f"tolerance-{packing}" if packing else "tolerance", write).read_text())

    def _made(self, name: str, write: Callable[[Path], None]) -> Path:
        return made(self.folder / name, write, slow=name.startswith("model"))
