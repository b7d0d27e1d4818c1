"""Fitting a network with memory at every step of stored sequences (Kapturowski et al., 2019)."""

import torch
from torch import Tensor

from torchtrace._nest import Nest, map_leaves
from torchtrace.agents.parts.windows import Fit, WindowOptions
from torchtrace.nets.memory import Restarts, replaced
from torchtrace.nets.network import Network, Weights
from torchtrace.replay import Batch
from torchtrace.runtime import Metrics

# A sequence's priority leans towards its largest error, which a mean over many steps would wash out.
_SHARE_OF_LARGEST = 0.9


def sequence_gradients(
    networks: tuple[Network, Network],
    weights: tuple[Weights, Weights],
    numbers: WindowOptions,
    batch: Batch,
    *,
    double_q: bool,
) -> tuple[Weights, Tensor, Metrics]:
    """As ``window_gradients``, with a priority for each sequence. The pairs are online, and then target."""
    obs = map_leaves(lambda first, rest: torch.cat([first[:, None], rest], 1), batch.obs, batch.next_obs)
    inputs, valid = numbers.preprocess(obs), batch.valid
    memories = [_burnt_in(*pair, numbers, batch) for pair in zip(networks, weights, strict=True)]
    next_q = networks[1].unroll(weights[1], inputs, memories[1])[0][:, 1:]
    action = torch.cat([batch.action[:, None], batch.next_action[:, :-1]], 1)
    fit = Fit(numbers, action, batch.weights[:, None], valid)

    def loss(q: Tensor) -> Tensor:
        online = q[:, 1:].detach() if double_q else None
        return fit.loss(q[:, :-1], batch.with_values(next_q, numbers.target_probabilities, online))

    grads = networks[0].loss_gradients(weights[0], inputs, loss, memory=memories[0])[1]
    sizes = fit.td_error.abs() * valid
    return grads, (sizes.sum(1) / valid.sum(1)).lerp(sizes.amax(1), _SHARE_OF_LARGEST), fit.metrics


def _burnt_in(network: Network, weights: Weights, numbers: WindowOptions, batch: Batch) -> Nest:
    """The memory before each sequence: the acting network's, some steps earlier, run on by this network."""
    if batch.history is None:
        return batch.extras
    stored, valid = map_leaves(lambda leaf: leaf[:, 0], batch.history.extras), batch.history.valid
    # Near an episode's start there are fewer such steps, and the earliest is repeated.
    restarts = Restarts(torch.cat([~valid[:, :1], ~valid[:, :-1]], 1), stored)
    memory = network.unroll(weights, numbers.preprocess(batch.history.obs), stored, restarts)[1]
    return replaced(memory, ~valid[:, -1], stored)
