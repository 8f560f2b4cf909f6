# What troupe.service runs. After an edit: systemctl reload troupe. Troupe's configuration.md describes every key.
model: HuggingFaceTB/SmolLM2-135M-Instruct
name: base
http: 127.0.0.1:8000
state_dir: /var/lib/troupe/state

# adapters:
#   sql: /srv/adapters/sql
