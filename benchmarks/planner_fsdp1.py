"""Why published LoRA runs on several GPUs need more memory than Shardwise: `python -m benchmarks.planner_fsdp1`.

They use the first FSDP with reentrant gradient checkpointing. It hooks the input of each frozen layer, to learn when to
free its weights, and the hook keeps that input and its gradient until the backward pass ends. This counts the hidden
states that each further layer adds to the peak of a stock Llama. Checkpointing itself needs one.
"""

import warnings

import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from peft.utils.other import fsdp_auto_wrap_policy
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import CheckpointImpl, checkpoint_wrapper
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.planner_cases import SHAPES
from benchmarks.planner_trace import LiveBytes

SHAPE, TOKENS = SHAPES["few words"], (4, 128)


def peak_above_the_state(depth, sharded, frozen):
    with LiveBytes(has_values=True) as live:
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**SHAPE | {"num_hidden_layers": depth}))
        layers = model.model.layers
        model.enable_input_require_grads()
        if frozen:
            model = get_peft_model(model, LoraConfig(r=1, target_modules=["q_proj", "k_proj", "v_proj", "o_proj"]))
        if sharded:
            policy = fsdp_auto_wrap_policy(model)
            model = FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=torch.device("cpu"))
        for index, layer in enumerate(layers):  # around FSDP's wrapper, as transformers 4.45 had it
            layers[index] = checkpoint_wrapper(layer, CheckpointImpl.REENTRANT)
        tokens = torch.zeros(TOKENS, dtype=torch.long)
        for _ in range(2):  # the second has the first's gradients in its state
            state = sum(storage.nbytes() for storage in live.storages.values())
            live.next_part()
            model(input_ids=tokens, labels=tokens, use_cache=False).loss.backward()
        return live.peaks[-1] - state


def main():
    warnings.simplefilter("ignore")
    dist.init_process_group("fake", rank=0, world_size=4, store=FakeStore())
    hidden_state = TOKENS[0] * TOKENS[1] * SHAPE["hidden_size"] * 4
    for name, *setup in (
        ("LoRA on one device", False, True),
        ("all weights under FSDP1", True, False),
        ("LoRA under FSDP1", True, True),
    ):
        shallow, deep = (peak_above_the_state(depth, *setup) for depth in (10, 12))
        print(f"{name:35} {(deep - shallow) / 2 / hidden_state:.2f} hidden states a layer", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
