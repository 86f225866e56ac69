# 70B on four nodes: one copy of the training state, sharded over all 32 devices.
defaults:
  - fsdp_full_shard
  - override model: llama3_70b
  - override hardware: h100_80gb
  - _self_

cluster:
  nodes: 4
train:
  batch_size: 128
