"""peft_batch.py THREADS DTYPE MODEL ADAPTER...: answers each line of requests with one mixed batch."""

import json
import sys
from pathlib import Path

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM


def main() -> None:
    threads, dtype, folder, first, *others = sys.argv[1:]
    torch.set_num_threads(int(threads))
    base = AutoModelForCausalLM.from_pretrained(folder, dtype=getattr(torch, dtype))
    # By default PEFT would widen the adapters to fp32, and convert each layer's inputs for them.
    options = {"autocast_adapter_dtype": False, "low_cpu_mem_usage": True}
    model = PeftModel.from_pretrained(base, first, adapter_name=Path(first).name, **options)
    for adapter in others:
        model.load_adapter(adapter, adapter_name=Path(adapter).name, **options)
    model.eval()
    print("loaded", flush=True)

    for line in sys.stdin:
        requests = json.loads(line)
        prompts = torch.tensor([request["prompt"] for request in requests])
        with torch.inference_mode():
            sequences = model.generate(
                input_ids=prompts,
                attention_mask=torch.ones_like(prompts),
                adapter_names=[request["adapter"] or "__base__" for request in requests],
                max_new_tokens=requests[0]["new_tokens"],
                do_sample=False,
            )
        print(json.dumps(sequences[:, prompts.shape[1] :].tolist()), flush=True)


if __name__ == "__main__":
    main()
