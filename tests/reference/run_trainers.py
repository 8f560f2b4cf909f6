"""Runs TRL's and Axolotl's own code against a cluster, and records its calls for test_trainers.py to replay.

python tests/reference/run_trainers.py

Needs torch, peft, trl and pytest, and `pip install --no-deps axolotl`.
"""

import ast
import asyncio
import functools
import importlib.metadata
import json
import logging
import sys
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import MethodType, SimpleNamespace

import aiohttp
import requests
import torch
from accelerate import Accelerator
from peft import PeftModel
from tiny_models import load_model
from trl.generation.async_vllm_client import AsyncVLLMClient
from trl.generation.vllm_client import VLLMClient
from trl.trainer import async_grpo_trainer as grpo

sys.path.append(str(Path(__file__).parents[1] / "e2e"))
import harness

PROMPT = harness.answers()["r16"]["cases"][0]["prompt"]
TEMPERATURE = 0.7
calls = []


def start_recorder(url, folder):
    class Recorder(BaseHTTPRequestHandler):
        def forward(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            reply = requests.request(self.command, url + self.path, data=body, timeout=harness.PATIENCE)
            sent = json.loads(body or "null")
            if sent and "lora_path" in sent:
                sent["lora_path"] = "FOLDER" + sent["lora_path"].removeprefix(str(folder))
            calls.append(
                {"method": self.command, "target": self.path, "body": sent, "status": reply.status_code}
            )
            self.send_response(reply.status_code)
            self.send_header("Content-Type", reply.headers["Content-Type"])
            self.end_headers()
            self.wfile.write(reply.content)

        do_GET = do_POST = forward

    server = ThreadingHTTPServer(("127.0.0.1", 0), Recorder)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"http://127.0.0.1:{server.server_port}"


def with_methods(kind, names, **fields):
    """Stands in for an object whose constructor would need a GPU. The methods are the class's own."""
    made = SimpleNamespace(**fields)
    for name in names:
        setattr(made, name, MethodType(getattr(kind, name), made))
    return made


async def roll_out(url, name, model, top_k):
    config = SimpleNamespace(
        max_completion_length=8,
        temperature=TEMPERATURE,
        top_p=1.0,
        top_k=top_k,
        min_p=None,
        vllm_server_timeout=60,
    )
    async with aiohttp.ClientSession() as session:
        loop = with_methods(
            grpo.AsyncRolloutLoop,
            ["_check_sampling_replay", "generate_one_turn", "_post", "_retry"],
            config=config, session=session, vllm_server_url=url, sampling_replay=top_k > 0, model_version=1,
            num_sampler_logprobs=3, eos_token_ids=[0], _request_model=name,
        )  # fmt: skip
        await loop._check_sampling_replay()
        # Troupe's own version number turns this off, but the route is there.
        loop.sampling_replay = top_k > 0
        turn = await loop.generate_one_turn(PROMPT)
    with torch.no_grad():
        logits = model(torch.tensor([PROMPT + turn.output_ids])).logits[0, len(PROMPT) - 1 : -1] / TEMPERATURE
    for row, mask in zip(logits, turn.output_sampling_mask or [], strict=False):
        row[[token for token in range(len(row)) if token not in mask]] = -torch.inf
    own = logits.log_softmax(-1).gather(1, torch.tensor(turn.output_ids)[:, None])[:, 0]
    error = (own - torch.tensor(turn.output_log_probs)).abs().max().item()
    print(f"TRL, top_k {top_k}: {len(own)} tokens, largest difference from the trainer {error:.4f}")
    assert error < harness.answers()["r16"]["tolerance"] / TEMPERATURE


def run_trl(url, model, folder):
    accelerator = Accelerator()
    client = AsyncVLLMClient(url, timeout=60)
    client.wait_for_server_ready()
    assert (client.get_max_model_len(), client.get_dtype()) == (2048, "torch.bfloat16")
    args = SimpleNamespace(max_staleness=0)
    assert grpo.select_adapter_sync(client.get_server_info(), model, args)
    trainer = with_methods(
        grpo.AsyncGRPOTrainer,
        ["_sync_weight_lora"],
        accelerator=accelerator, model=model, args=args, vllm_client=client, model_version=0,
        rollout_worker=None, _lora_dir=str(folder / "trl"), _lora_name="policy", _adapter_name="default",
    )  # fmt: skip
    for version in (1, 2):
        trainer._sync_weight_lora(0)
        asyncio.run(roll_out(url, f"policy-v{version}", model, top_k=0 if version == 1 else 20))


def run_axolotl(url, model, folder):
    """Its module imports most of a GPU's stack, so the one function is taken from the installed file."""
    file = importlib.metadata.distribution("axolotl").locate_file(
        "axolotl/core/trainers/grpo/async_trainer.py"
    )
    nodes = ast.walk(ast.parse(Path(file).read_text()))
    function = next(node for node in nodes if getattr(node, "name", "") == "_sync_lora_adapter")
    scope = {"logger": logging.getLogger("axolotl")}
    exec(compile(ast.Module([function], []), file, "exec"), scope)
    client = with_methods(
        VLLMClient, ["reset_prefix_cache", "_post"], base_url=url, session=requests.Session()
    )
    generation = SimpleNamespace(accelerator=Accelerator(), model=model, mode="server", vllm_client=client)
    publish = functools.partial(
        scope["_sync_lora_adapter"], SimpleNamespace(vllm_generation=generation, args=None)
    )
    tempfile.tempdir = str(folder)
    publish()
    publish()


def main():
    model = PeftModel.from_pretrained(
        load_model(harness.MODELS / "llama"), harness.ADAPTERS / "llama/r16"
    ).eval()
    # Saving would ask the hub about any other name.
    model.peft_config["default"].base_model_name_or_path = str(harness.MODELS / "llama")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        cluster = harness.Cluster(folder, adapter_dirs=[folder], logprobs_mode="processed")
        try:
            url = start_recorder(cluster.up().url, folder)
            run_trl(url, model, folder)
            run_axolotl(url, model, folder)
            harness.complete(cluster.url, "axolotl-lora", PROMPT)
        finally:
            cluster.close()
    assert all(call["status"] == 200 for call in calls), calls
    lines = ",\n".join(json.dumps(call) for call in calls)
    (harness.ROOT / "tests/data/trainers/calls.json").write_text(f"[\n{lines}\n]\n")


if __name__ == "__main__":
    main()
