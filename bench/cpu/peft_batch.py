"""peft_batch.py THREADS MODEL ADAPTER...: answers each line of requests with one mixed batch of PEFT."""

import json
import sys
from pathlib import Path

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM


def main() -> None:
    threads, folder, first, *others = sys.argv[1:]
    torch.set_num_threads(int(threads))
    # Without bf16 instructions, PyTorch is far faster in fp32.
    base = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    model = PeftModel.from_pretrained(base, first, adapter_name=Path(first).name)
    for adapter in others:
        model.load_adapter(adapter, adapter_name=Path(adapter).name, low_cpu_mem_usage=True)
    model.eval()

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
