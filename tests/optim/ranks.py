"""One of two gloo processes: python -m tests.optim.ranks FOLDER RANK"""

import gc
import math
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from tests.optim.helpers import BUILDERS, flat, network, train


def main(folder, rank):
    early_model = network()
    early = BUILDERS["TDLambda"](early_model.parameters())
    dist.init_process_group("gloo", (folder / "rendezvous").as_uri(), rank=rank, world_size=2)
    results = {}
    for name, build in BUILDERS.items():
        model = network(torch.float64)
        model[0].bias.data += rank
        optimizer = build(model.parameters())
        results[name] = train(model, optimizer, range(rank, 12, 2))
        with pytest.raises(FloatingPointError):
            optimizer.step(td_error=math.nan if rank else 1.0, value=0.0, next_value=0.0)
        assert torch.equal(flat(model), results[name])

    wrapped = torch.nn.parallel.DistributedDataParallel(network())
    with pytest.raises(RuntimeError, match="DistributedDataParallel averages gradients"):
        train(wrapped, BUILDERS["TDLambda"](wrapped.parameters()), [rank])
    early_model[0].bias.data += rank
    with pytest.raises(RuntimeError, match="different weights"):
        train(early_model, early, [rank])
    torch.save(results, folder / f"{rank}.pt")
    # If the wrapper outlives the group, torch can deadlock while freeing them.
    del wrapped
    gc.collect()
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
