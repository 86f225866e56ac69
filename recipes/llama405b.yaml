# 405B on 64 nodes: whole gathered layers would leave no room for activations, so pairs of devices split them.
defaults:
  - llama70b_tensor
  - override model: llama3_405b
  - _self_

cluster:
  nodes: 64
data:
  max_length: 8192
train:
  batch_size: 512
