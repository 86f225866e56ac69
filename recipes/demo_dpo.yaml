# The second of two stages: DPO on the adapter that demo_sft has trained.
# The pairs are synthetic: demo_sft's model-written requests, each with its command and a slightly wrong one.
model: ./runs/demo_sft
objective: dpo
objective.sft_weight: 0.2 # the sides differ in a few tokens, so plain DPO would make both less likely
data:
  path: demo_pairs.jsonl
  eval_fraction: 0.125
optim:
  lr: 5e-5 # for so few steps
