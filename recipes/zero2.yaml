# ZeRO-2 on one node: every device keeps the weights, and an eighth of the gradients and optimizer state.
defaults:
  - model: mistral_7b
  - strategy: zero2
  - hardware: a100_80gb
  - _self_

cluster:
  devices: 8
data:
  max_length: 4096
train:
  batch_size: 64
