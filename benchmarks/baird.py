"""The agents' expected updates on Baird's counterexample."""

import torch
from torch import Tensor

from torchtrace.cli.reading import load_config
from torchtrace.envs.continuing import Baird
from torchtrace.training.run import Run

METHODS = {
    "TD": "algo=td_lambda optimizer=td_lambda lr=0.01",
    "TDC": "algo=tdrc_lambda lr=0.005 h_step=10 beta=0",
    "TDRC": "algo=tdrc_lambda lr=0.015625",
    "Emphatic TD": "algo=emphatic_td lr=0.03",
}


def expected_updates(options: str, sweeps: int) -> Tensor:
    """The weights before each sweep and after the last, ``[sweeps + 1, 8]``.

    Under the behaviour policy all 49 pairs of a state and a next state are equally likely. So an agent
    that averages over 49 environments, one for each pair, makes the expected update.
    """
    run = Run(
        load_config(*options.split(), "preset=baird", "num_envs=49", "compile=false", "tensor_env=false")
    )
    learner, features, now = run.learner, Baird().features, run.envs.timestep
    before, after = torch.cartesian_prod(torch.arange(7), torch.arange(7)).T
    ratio = 7.0 * (after == 6)
    now.obs[:] = features[after]
    history = [learner.state.agent.weights["network.1.weight"][0].clone()]
    for _ in range(sweeps):
        state = learner.state.agent
        state.obs.copy_(features[before])
        state.ratio.copy_(ratio)
        if hasattr(state, "follow_on"):  # each state's expected F, from the pairs that led to it; 1 at first
            state.follow_on.copy_(state.follow_on.view(7, 7).mean(0)[before].clamp(min=1))
        learner.step()
        history.append(learner.state.agent.weights["network.1.weight"][0].clone())
    return torch.stack(history)
