# A mixture with LoRA on its attention. method.targets=all,experts adapts the experts too.
defaults:
  - lora_24gb
  - override model: gpt_oss_20b
  - override hardware: h100_80gb
  - _self_

data:
  max_length: 4096
