# CPU offload: every weight of a 7B model trained on one 24 GB card, with the state in the host's RAM.
defaults:
  - zero3
  - override model: mistral_7b
  - override offload: cpu
  - override hardware: a10g
  - _self_

cluster:
  devices: 1
train:
  batch_size: 32
