# The tutorial's second stage: DPO teaches which team comes first when a ticket has two problems.
# The pairs are made of the first stage's model-written tickets.
model: ./runs/sft
objective: dpo
objective.sft_weight: 0.2
data:
  path: ticket_pairs.csv
  eval_path: ticket_pairs_test.csv
  columns: {prompt: message}
optim:
  lr: 2e-4
eval:
  metric: exact_match
run:
  dir: runs/dpo
