# ZeRO-3 on one node: the weights are sharded too, for a model that ZeRO-2 cannot hold.
defaults:
  - zero2
  - override model: mistral_nemo
  - override strategy: zero3
  - override hardware: a100_40gb
  - _self_

data:
  max_length: 2048
