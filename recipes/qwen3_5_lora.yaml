# A hybrid with LoRA on one card. The adapters go on its recurrent mixers too.
defaults:
  - lora_24gb
  - override model: qwen3_5_9b
  - override hardware: a100_40gb
  - _self_
