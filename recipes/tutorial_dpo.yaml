# The tutorial's second stage: DPO teaches which team comes first when a ticket has two problems.
# The pairs are made of the first stage's model-written tickets.
model: ./runs/sft              # start from the first stage's adapter
objective: dpo
objective.sft_weight: 1        # also train on the chosen answers, so that they stay likely
data:
  path: ticket_pairs.csv
  eval_path: ticket_pairs_test.csv
  columns: {prompt: message}
optim:
  lr: 2e-4
eval:
  metric: exact_match
  every_steps: 32              # only at the start and the end, to save time
run:
  dir: runs/dpo
