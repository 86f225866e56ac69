# Teach a 135M model to turn a request into an sbatch command, in a few minutes on two CPU cores.
# The data is synthetic: model-written sentence patterns, filled with random values. The prompts below are not in it.
model: smollm2_135m
data:
  path: demo.jsonl
  eval_fraction: 0.0625
optim:
  lr: 1e-4
eval:
  metric: exact_match
  prompts:
    - Run summarise.sh on 4 nodes with 8 GPUs each for 12 hours.
    - I need two nodes, 1 GPU per node, for 30 minutes. The script is plot.sh.
