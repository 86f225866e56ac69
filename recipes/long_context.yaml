# Examples of 128k tokens: context parallelism splits each one over the node's devices.
defaults:
  - fsdp_full_shard
  - override hardware: h100_80gb
  - _self_

parallel:
  context: 8
data:
  max_length: 131072
train:
  batch_size: 8
