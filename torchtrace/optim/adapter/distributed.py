"""Keeps replicas equal under ``torch.distributed``: each rank has its own traces, and all share updates."""

import gc
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from torchtrace.optim.vector import pack, unpack


def has_peers() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def copy_from_first_rank(params: Sequence[Tensor]) -> None:
    for param in params:
        dist.broadcast(param.detach(), 0)


def check_replicas(params: Sequence[Tensor]) -> None:
    """Refuse what would make the traces wrong or let the replicas drift. Slow, so it runs once."""
    # A parameter does not know that it is wrapped, so the wrappers have to be looked for.
    wrappers = [found for found in gc.get_objects() if issubclass(type(found), DistributedDataParallel)]
    if any(not set(params).isdisjoint(wrapper.parameters()) for wrapper in wrappers):
        raise RuntimeError(
            "DistributedDataParallel averages gradients, but each rank's trace needs its own. Remove the "
            "wrapper: a trace optimizer starts all ranks from rank 0's weights and averages their updates."
        )
    sums = torch.stack([param.detach().double().sum() for param in params])
    extremes = torch.cat([sums, -sums])
    dist.all_reduce(extremes, dist.ReduceOp.MAX)
    if not torch.equal(extremes[: len(sums)], -extremes[len(sums) :]):
        raise RuntimeError(
            "the ranks hold different weights. Build the optimizer after init_process_group, or pass "
            "distributed=False if each rank is meant to train a model of its own."
        )


def on_any_rank(flag: Tensor) -> Tensor:
    """So that all ranks raise together, and none waits for one that has stopped."""
    count = flag.float()
    dist.all_reduce(count)
    return count > 0


def mean_over_ranks(updates: Sequence[Tensor]) -> list[Tensor]:
    flat = pack(updates) / dist.get_world_size()
    dist.all_reduce(flat)
    return unpack(flat, updates)
