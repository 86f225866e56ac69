"""Each private name that Shardwise relies on."""

import inspect

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from shardwise.private import (
    collectives_begun,
    compile_whole,
    forget_layout,
    let_vary,
    onednn_linear,
    parameter_reads,
    process_groups,
    start_compiler,
    times_changed,
    unsaved_buffers,
)


def test_a_dispatch_mode_sees_operations():
    seen = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(op.__name__)
            return op(*args, **kwargs or {})

    matrix = torch.ones(2, 2)
    with Watch():
        matrix @ matrix
        onednn_linear(matrix, matrix, None)
    assert seen == ["mm.default", "_linear_pointwise.default"]


def test_onednn_multiplies_strided_operands():
    inputs, weight, bias = torch.randn(5, 3).T, torch.randn(5, 4).T, torch.randn(4)
    torch.testing.assert_close(onednn_linear(inputs, weight, bias), inputs @ weight.T + bias)


def test_the_compiler_still_has_the_names():
    start_compiler()
    compile_whole(torch.neg)  # it refuses an option that it does not know
    let_vary([varying := torch.ones(2, 3)], 1)
    assert varying._dynamo_weak_dynamic_indices == {1}


def test_deepspeed_still_has_the_names():
    from deepspeed.comm.torch import build_shm_op
    from deepspeed.utils import mixed_precision_linkage, tensor_fragment

    assert "not deepspeed.ops.__compatible_ops__.get(builder.NAME, False)" in inspect.getsource(build_shm_op)
    assert "._hp_mapping = " in inspect.getsource(mixed_precision_linkage)
    fields = tensor_fragment.__dataclass_fields__
    assert {"lp_fragment_address", "hp_fragment_address", "param_group_index"} <= fields.keys()


def test_fsdp_still_has_the_names():
    from torch.distributed.fsdp import FSDPModule
    from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState

    assert callable(FSDPModule._get_fsdp_state)
    assert callable(FSDPState._root_post_backward_final_callback)


def test_deepspeed_still_gives_a_partitioned_parameter_its_attributes():
    from deepspeed.runtime.zero import partition_parameters

    source = inspect.getsource(partition_parameters)
    for name in ("ds_id", "ds_shape", "ds_numel", "ds_tensor", "partition_numel"):
        assert f"param.{name} = " in source


def test_groups_are_listed_and_count_their_collectives():
    dist.init_process_group("gloo", rank=0, world_size=1, store=dist.HashStore())
    try:
        group, before = dist.new_group(), collectives_begun()
        dist.all_reduce(torch.zeros(1), group=group)
        assert process_groups() == [dist.group.WORLD, group]
        assert collectives_begun() == before + 1
        forget_layout()
    finally:
        dist.destroy_process_group()


def test_a_modules_unsaved_buffers_parameter_reads_and_changes_are_seen():
    module, reads = torch.nn.Linear(2, 2), []
    module.register_buffer("worked_out", torch.ones(1), persistent=False)
    assert unsaved_buffers(module) == {"worked_out"}
    with parameter_reads(module, lambda: reads.append(1)):
        weight = module.weight.detach()
    assert module.bias is not None and reads == [1]
    before = times_changed(weight)
    assert times_changed(weight.mul_(1)) == before + 1
