# LoRA on one 24 GB card: the base model is frozen, so it needs no gradients or optimizer state.
defaults:
  - model: llama3_8b
  - method: lora
  - hardware: rtx_4090
  - _self_

cluster:
  devices: 1
data:
  max_length: 2048
train:
  batch_size: 16
