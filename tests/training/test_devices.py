"""Devices other than the CPU: a fake one anywhere, and a GPU where there is one."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests import runs
from torchtrace.cli.reading import load_config
from torchtrace.runtime import Shelf
from torchtrace.training.building import build_agent, choose_twins, describe_task, env_factory
from torchtrace.training.learner import Learner

STEPS = [
    "algo=q_lambda num_envs=4",
    "algo=sarsa_lambda env=Taxi-v4",
    "algo=actor_critic env=Pendulum-v1",
    "algo=td_lambda",
    "algo=q_lambda env=torchtrace/StochasticWindyGridworld-v0",
]
REPLAY = "algo=qsigma env=Acrobot-v1 learning_starts=20 prioritized=true"


class NoTransfers(TorchDispatchMode):
    """Reading a value on the fake device raises by itself. A single number goes with a kernel's launch."""

    operations = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        tensors = list(filter(torch.is_tensor, tree_leaves((args, kwargs, result))))
        is_copy = "copy" in str(function)
        assert len({t.device for t in tensors if t.ndim or is_copy}) <= 1, function
        self.operations += 1
        return result


@pytest.mark.parametrize("options", [*STEPS, f"{REPLAY} buffer_device=meta"])
def test_a_step_in_a_tensor_environment_moves_nothing_to_or_from_the_host(options):
    config, device = load_config(*options.split(), "compile=eager"), torch.device("meta")
    env = env_factory(config)()
    task = describe_task(config, env)
    twins = choose_twins(config, env, task, device, required=True)
    learner = Learner(build_agent(config, task, device), config, twins, None, Shelf())
    with NoTransfers() as mode:
        learner.machine.calls[0]()
    assert mode.operations > 100


@pytest.mark.cuda
@pytest.mark.parametrize("twin", ["true", "false"])
@pytest.mark.parametrize("mode", ["eager", "true"])
@pytest.mark.parametrize("options", [STEPS[0], STEPS[2], REPLAY])
def test_a_gpu_learns_what_the_cpu_does_and_resumes(options, mode, twin, tmp_path):
    options += f" tensor_env={twin} steps=60 checkpoint_every=25 evaluation.times=2"
    cpu = runs.train(f"{options} compile=eager", tmp_path / "cpu")[0]
    gpu = runs.crash_and_resume(f"{options} compile={mode} device=cuda", tmp_path / "gpu", at=40)[0]
    assert_close(runs.weights(gpu).cpu(), runs.weights(cpu), rtol=1e-2, atol=1e-3)
