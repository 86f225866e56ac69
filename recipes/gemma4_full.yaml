# Every weight of a vision model's text part, on two nodes. The export has the vision tower again, untouched.
model: gemma4_31b
hardware: h100_80gb
cluster.nodes: 2
cluster.devices: 8
data.max_length: 4096
train.batch_size: 64
