# QLoRA for 70B on one 80 GB card: the frozen base model is kept in 4 bits.
defaults:
  - lora_24gb
  - override model: llama3_70b
  - override method: qlora
  - override hardware: a100_80gb
  - _self_
