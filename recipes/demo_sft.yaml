# The first of two stages: LoRA on the demo's requests. demo_dpo goes on from it.
model: smollm2_135m
method: lora
data:
  path: demo.jsonl
  eval_fraction: 0.0625
run:
  dir: runs/demo_sft
