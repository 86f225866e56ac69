# FSDP SHARD_GRAD_OP: layers stay gathered until the backward pass, which saves traffic over slow links.
defaults:
  - fsdp_full_shard
  - override model: llama3_3b
  - override strategy: fsdp_shard_grad_op
  - override hardware: l40s
  - _self_

cluster:
  devices: 4
data:
  max_length: 2048
