# Each key that release 0.1 documented.
model: HuggingFaceTB/SmolLM2-135M-Instruct
name: base
state_dir: state
adapters: {sql: adapters/pirate, support: hf://acme/support-lora@v3}
adapter_dirs: [adapters]
tensor_parallel: 1
quantization: nf4
max_context: 512
step_tokens: 256
max_running: 8
prefix_cache: true
random_weights: false
grace: 30s
peer_timeout: 2s
step_timeout: 5m
log_format: json
log_level: info
join_port: 17000
ssh_options: [-F, ssh_config]
http: 127.0.0.1:8000
api_key: one
tenants:
  ops: {key_env: OPS_KEY, admin: true}
  acme: {key: two, adapters: [sql, "acme-*"], requests_per_minute: 600, weight: 2}
https: {certificate: fullchain.pem, key: privkey.pem}
allowed_origins: [https://app.example.com]
limits: {body: 16MiB, upload: 1GiB, connections: 1000, client_timeout: 60s}
autoscale:
  min: 1
  max: 8
  queue_delay: 1s
  pool_pressure: 0.9
  up_after: 3s
  down_after: 60s
  start_timeout: 10m
  start: [sbatch, --job-name, "{name}", join.sbatch, "{name}", "{token}"]
  stop: [scancel, --name, "{name}"]
nodes:
  - {name: head, host: 127.0.0.1, devices: [], port: 17001, transfer_port: 17002}
  - {name: a, devices: [cpu], pool: 64MiB, host_cache: 64MiB, threads: 1, http: 8001}
  - {name: b, devices: [cpu], memory_fraction: 0.1, standby: true}
  - {name: c, host: 192.0.2.1, devices: [cpu], pool: 64MiB, ssh: user@alias, state_dir: /srv/troupe}
