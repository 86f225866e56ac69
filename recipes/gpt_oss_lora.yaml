# A mixture with LoRA on its attention. method.targets=all,experts adapts the experts too.
model: gpt_oss_20b
method: lora
hardware: h100_80gb
cluster.devices: 1
data.max_length: 4096
train.batch_size: 16
