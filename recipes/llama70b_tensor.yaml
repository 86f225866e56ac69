# 70B with tensor x FSDP: pairs of devices split each matrix, so a small batch still fills 64 of them.
defaults:
  - llama70b_multinode
  - _self_

parallel:
  tensor: 2
cluster:
  nodes: 8
train:
  batch_size: 32
