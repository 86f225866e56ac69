# FSDP FULL_SHARD: the least memory, since a layer is gathered only while it is used.
defaults:
  - model: llama3_8b
  - strategy: fsdp_full_shard
  - hardware: a100_40gb
  - _self_

cluster:
  devices: 8
data:
  max_length: 4096
train:
  batch_size: 64
