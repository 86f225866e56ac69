model: ./base
data: {path: sums.jsonl}
train: {batch_size: 4, steps: 6}
optim: {lr: 1e-2}
hardware: cpu
eval: {every_steps: 2}
