# Every weight of a vision model's text part, on two nodes. The export has the vision tower again, untouched.
defaults:
  - model: gemma4_31b
  - hardware: h100_80gb
  - _self_

cluster:
  nodes: 2
  devices: 8
data:
  max_length: 4096
train:
  batch_size: 64
