# A hybrid with LoRA on one card. The adapters go on its recurrent mixers too.
model: qwen3_5_9b
method: lora
hardware: a100_40gb
cluster.devices: 1
data.max_length: 2048
train.batch_size: 16
