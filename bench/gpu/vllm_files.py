"""Takes vLLM's LoRA kernels from its wheel. Run as a module, it fetches them ahead of time."""

import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from bench.common.servers import ROOT, BenchError

VERSION = "0.35.0"
FOLDER = ROOT / "build" / f"vllm-{VERSION}"
PACKAGE = "vllm/lora/ops/triton_ops"
MODULES = ("kernel_utils", "utils", "lora_kernel_metadata", "lora_shrink_op", "lora_expand_op")


def fetch() -> None:
    if all((FOLDER / PACKAGE / f"{name}.py").exists() for name in MODULES):
        return
    with tempfile.TemporaryDirectory() as folder:
        options = ["--quiet", "--no-deps", "--only-binary=:all:", "--retries=0", "--dest", folder]
        command = [sys.executable, "-m", "pip", "download", *options, f"vllm=={VERSION}"]
        result = subprocess.run(command, capture_output=True, text=True)
        if result.returncode != 0:
            raise BenchError(f"cannot download vLLM's wheel: {result.stderr.strip()}")
        with zipfile.ZipFile(next(Path(folder).glob("*.whl"))) as wheel:
            wheel.extractall(FOLDER, [f"{PACKAGE}/{name}.py" for name in MODULES])


if __name__ == "__main__":
    try:
        fetch()
    except BenchError as failure:
        sys.exit(str(failure))
    print(FOLDER.relative_to(ROOT))
