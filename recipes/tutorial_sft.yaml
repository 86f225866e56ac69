# The tutorial's first stage: teach a 135M model which team should get a support ticket.
# The tickets are model-written and model-labelled.
model: smollm2_135m            # a preset; a Hugging Face id or a folder works too
method: lora                   # train small adapters, and not every weight
data:
  path: tickets.csv
  eval_path: tickets_test.csv  # held out
  columns: {prompt: message, response: team}
train:
  epochs: 2
optim:
  lr: 1e-3                     # the learning rate, which is high for so short a run
eval:
  metric: exact_match          # an answer is right if it is exactly the team's name
run:
  dir: runs/sft
