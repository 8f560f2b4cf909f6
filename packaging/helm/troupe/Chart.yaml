apiVersion: v2
name: troupe
description: Serves thousands of LoRA adapters over one base model
version: 0.2.0
kubeVersion: ">=1.30.0-0"
