# NVMe offload: every weight of a 70B model trained on one node, with the state on a local disk.
defaults:
  - zero3
  - override model: llama3_70b
  - override offload: nvme
  - _self_

offload:
  path: /tmp  # set this to a folder on the fast disk, such as ${oc.env:LOCAL_SCRATCH}
train:
  batch_size: 256
