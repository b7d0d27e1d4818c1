import io

import pytest
import torch

from tests import runs
from torchtrace.errors import UsageError

TREADMILL = "env=tests.tasks:Treadmill-v0 +env_kwargs.actions=1 net=linear gamma=0.5 steps=400 lr_final=1"


def saved_size(run):
    file = io.BytesIO()
    torch.save(run.learner.state_dict(), file)
    return file.tell()


@pytest.mark.parametrize(
    "algo",
    [
        *(
            "nstep_td",
            "td_lambda",
            "lambda_return form=truncated",
            "sarsa_lambda",
            "qsigma_lambda trace=dutch",
        ),
        "qsigma online=true optimizer=sgd lr=0.2",
        "qsigma buffer_size=50 learning_starts=9 target_every=9 optimizer=sgd lr=0.5",
    ],
)
def test_bounded_methods_learn_in_bounded_memory(algo):
    run = runs.build(f"algo={algo} {TREADMILL}")
    sizes = []
    for steps in (100, 400):
        runs.advance(run, steps)
        sizes.append(saved_size(run))
    assert sizes[1] <= sizes[0] + 128  # counters gain digits
    assert runs.values(run, torch.arange(3))[:, 0].tolist() == pytest.approx([2, 2, 2], abs=0.01)


@pytest.mark.parametrize(
    "algo",
    [
        "nstep_td n=inf",
        "lambda_return",
        "lambda_return form=online",
        "sarsa n=inf",
        "sarsa n=inf online=true",
    ],
)
def test_methods_that_wait_for_an_end_stop_at_the_stated_length(algo):
    run = runs.build(f"algo={algo} {TREADMILL} max_episode_length=12")
    with pytest.raises(UsageError, match="limit of 12 steps"):
        runs.advance(run, 100)
    assert run.envs.steps == 13
