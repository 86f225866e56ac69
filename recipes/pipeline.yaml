# A pipeline between nodes and FSDP inside each: only activations cross a slow network.
defaults:
  - fsdp_hybrid_shard
  - override model: llama3_70b
  - _self_

parallel:
  pipeline: 4
hardware:
  network_gb_s: 12.5  # 100 Gb/s a node
