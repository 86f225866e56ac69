"""One interface over DDP, DeepSpeed and the device mesh. `base.create_engine` picks among them."""
