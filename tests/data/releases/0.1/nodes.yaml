# A head and two worker processes on this machine. docs/configuration.md describes every key.
model: HuggingFaceTB/SmolLM2-135M-Instruct
name: base
http: 127.0.0.1:8000

adapters:
  pirate: adapters/pirate
  json: adapters/json
  emoji: adapters/emoji
adapter_dirs: [adapters]

nodes:
  - name: head
    devices: []
  - name: a
    devices: auto # every GPU, or else the CPU
    pool: 512MiB
  - name: b
    devices: auto
    pool: 512MiB
