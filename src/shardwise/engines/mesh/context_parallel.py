"""Context parallelism, by the all-to-all of DeepSpeed-Ulysses (Jacobs et al., 2023).

Each rank runs the layers on its shard of a micro-batch's tokens. For attention the ranks trade: each gets all the
tokens but only some heads. So packing, shared prefixes and windows work unchanged, and the work is even.
"""

import math
from dataclasses import replace

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from shardwise.data.packing import MicroBatch, Values
from shardwise.data.store import NO_LABEL
from shardwise.engines.mesh.exchange import GROUPS, all_tokens, own_shard
from shardwise.model.attention import Kernel, Scoring
from shardwise.model.batch import Batch


def own_tokens(batch: MicroBatch, mesh: DeviceMesh) -> MicroBatch:
    """This rank's tokens and labels. The sequences' bounds stay those of the whole micro-batch."""
    length = math.ceil(len(batch.tokens) / mesh.size())
    start = length * mesh.get_local_rank()
    mine = (batch.label_rows >= start) & (batch.label_rows < start + length)

    def shard(values: np.ndarray) -> np.ndarray:
        return np.pad(values, (0, length * mesh.size() - len(values)))[start : start + length]

    def own(values: np.ndarray, absent: int = 0) -> np.ndarray:
        """A rank that has no label gets one that counts for nothing."""
        return values[mine] if mine.any() else np.full(1, absent, values.dtype)

    def late_weights(own_losses: Values) -> Values:
        """A sequence's labels are spread over the ranks."""
        assert batch.late_weights
        dist.all_reduce(losses := torch.from_numpy(own_losses).to(mesh.device_type), group=mesh.get_group())
        return batch.late_weights(losses.cpu().numpy())

    return replace(
        batch,
        late_weights=batch.late_weights and late_weights,
        first_row=start,
        tokens=shard(batch.tokens),
        positions=shard(batch.positions),
        label_rows=own(batch.label_rows - start),
        labels=own(batch.labels, NO_LABEL),
        label_sequences=own(batch.label_sequences),
        label_weights=own(batch.label_weights),
    )


def across_ranks(kernel: Kernel, mesh: DeviceMesh) -> Kernel:
    size, GROUPS["context"] = mesh.size(), mesh.get_group()

    def attend(query: Tensor, key: Tensor, value: Tensor, batch: Batch, scoring: Scoring) -> Tensor:
        length = query.shape[0]
        if (repeats := size // math.gcd(size, key.shape[1])) > 1:  # too few key heads to go round
            key, value = key.repeat_interleave(repeats, dim=1), value.repeat_interleave(repeats, dim=1)
        by_rank = [tensor.unflatten(1, (size, -1)) for tensor in (query, key, value)]
        traded = all_tokens(torch.cat(by_rank, dim=2), batch.sizes.shape[0], "context", size)
        query, key, value = traded.split([tensor.shape[2] for tensor in by_rank], dim=1)
        if scoring.sinks is not None:
            scoring = scoring._replace(sinks=scoring.sinks.chunk(size)[mesh.get_local_rank()])
        output = kernel(query, key, value, batch, scoring)
        return own_shard(output, length, "context", size).flatten(1, 2)

    return attend
