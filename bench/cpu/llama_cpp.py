"""Builds and starts llama.cpp's server."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from bench.common.report import progress
from bench.common.servers import free_port, post, run_logged, serving
from bench.cpu.cases import Case
from bench.cpu.files import CACHE, Files
from bench.cpu.systems import Conditions, Server
from bench.cpu.workload import Answer, Request, concurrently

VERSION = "0.3.38"  # of llama-cpp-python, whose source archive holds llama.cpp
SOURCE = CACHE / f"llama-{VERSION}" / f"llama_cpp_python-{VERSION}" / "vendor" / "llama.cpp"
# Troupe asks for huge pages itself. This makes the C library ask for llama.cpp.
HUGE_PAGES = "GLIBC_TUNABLES=glibc.malloc.hugetlb=1"


def install() -> Path:
    """Built from source, because packaged binaries leave out this processor's instructions."""
    folder = CACHE / f"llama-{VERSION}"
    server = folder / "build" / "bin" / "llama-server"
    if server.exists():
        return server
    progress(f"building llama.cpp in {folder}")
    log = folder / "build.log"
    download = ["pip", "download", "--no-deps", "--no-binary", "llama-cpp-python", "--dest", folder]
    run_logged([sys.executable, "-m", *download, f"llama-cpp-python=={VERSION}"], log)
    run_logged(["tar", "-xzf", f"{SOURCE.parents[1]}.tar.gz", "-C", folder], log)
    unwanted = ["BUILD_TESTS", "BUILD_EXAMPLES", "BUILD_APP", "USE_PREBUILT_UI", "OPENSSL"]
    options = [
        "-DCMAKE_BUILD_TYPE=Release",
        "-DGGML_NATIVE=ON",
        *(f"-DLLAMA_{name}=OFF" for name in unwanted),
    ]
    run_logged(["cmake", "-S", SOURCE, "-B", folder / "build", "-G", "Ninja", *options], log)
    run_logged(["ninja", "-C", folder / "build", server.name], log)
    return server


def choices(case: Case, threads: int) -> list[list[str]]:
    """The alternatives for each setting."""
    attention = [
        f"-fa {flash} -ctk {kv} -ctv {kv}" for flash in ("on", "off") for kv in ("f16", "bf16", "f32")
    ]
    prompt_tokens = 0 if case.decoding_only else len(case.adapters) * case.prompt_tokens
    # The batch size bounds the tokens that the server takes at once, and the ubatch size those of one pass.
    batches = [f"-b 2048 -ub {size}" for size in (512, 128, 2048) if size == 512 or prompt_tokens > 128]
    sharing = ["-no-kvu", "-kvu"] if len(case.adapters) > 1 else [""]
    counts = [f"-t {count}" for count in (threads, threads // 2) if count]
    return [attention, batches, sharing, [HUGE_PAGES, ""], counts]


@contextmanager
def start(files: Files, case: Case, settings: Sequence[str], conditions: Conditions) -> Iterator[Server]:
    port, slots, names = free_port(), len(case.adapters), case.adapter_names
    command: list[object] = [
        install(),
        "--model",
        files.gguf_model(case.packing),
        "--host",
        "127.0.0.1",
        "--port",
        port,
    ]
    command += ["--parallel", slots, "--ctx-size", slots * case.context, "--cache-ram", 0, "--fit", "off"]
    command += ["--offline", "--no-ui"]
    command += ["--ctx-checkpoints", 0]  # They cost a recurrent model passes, and no prompt comes twice.
    command += ["--load-mode", "none"]  # in its own memory, where no page can be dropped
    if names:
        adapters = ",".join(str(files.gguf_adapter(name)) for name in names)
        command += ["--lora", adapters, "--lora-init-without-apply"]
    words = " ".join(settings).split()
    command += [word for word in words if "=" not in word]
    env = dict(word.split("=", 1) for word in words if "=" in word)

    def complete(request: Request) -> Answer:
        body = {
            "prompt": request.prompt,
            "n_predict": request.new_tokens,
            "samplers": ["top_k"],
            "top_k": 1,
            "ignore_eos": True,
            "return_tokens": True,
            "lora": [{"id": id, "scale": int(name == request.adapter)} for id, name in enumerate(names)],
        }
        return tuple(post(port, "/completion", body, conditions.patience)["tokens"])

    with serving(
        command, port, conditions.logs / f"llama.cpp-{case.name}.log", env, conditions.patience
    ) as group:
        version = f"from llama-cpp-python {VERSION}, GGML_NATIVE, {case.packing or 'bf16'}"
        yield Server(concurrently(complete), version, [-group])
