# The choice that applies in each group when nobody makes one. docs/config.md lists every key and its default.
defaults:
  - model: smollm2_135m
  - objective: sft
  - method: full
  - strategy: auto
  - offload: none
  - cluster: local
  - hardware: auto
  - _self_
