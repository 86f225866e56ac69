# Hybrid sharding: one copy in each node, so that only gradients cross the network, once a step.
defaults:
  - fsdp_full_shard
  - override strategy: fsdp_hybrid_shard
  - override hardware: a100_80gb
  - _self_

cluster:
  nodes: 4
train:
  batch_size: 256
