"""A compiled step gives the eager result, or refuses. The tape shares all of this with machine code."""

import random
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from torchtrace import CompiledStep, NormalizedTDLambda, errors
from torchtrace.runtime import CompileError, inductor

SETTINGS = {"bonus": 0.0}


@pytest.fixture(autouse=True)
def fresh_warnings():
    errors._warn.cache_clear()


class Learner:
    def __init__(self, mode):
        torch.manual_seed(0)
        self.net = nn.Sequential(
            nn.Linear(3, 4), nn.LeakyReLU(0.1), nn.BatchNorm1d(4), nn.Linear(4, 1)
        ).eval()
        self.optimizer = NormalizedTDLambda(self.net.parameters())
        self.target, self.shift, self.calls = torch.ones(()), np.zeros(1, np.float32), 0
        self.step = CompiledStep(self.learn, mode)

    def learn(self, obs):
        params = [param for param in self.net.parameters() if param.requires_grad]
        value = self.net(obs)[0, 0]
        td_error = self.target + SETTINGS["bonus"] + float(self.shift[0]) - value
        self.optimizer.step(
            td_error=td_error, grads=dict(zip(params, torch.autograd.grad(value, params), strict=True))
        )

    def run(self, steps):
        for t in steps:
            self.calls += 1
            self.step(torch.arange(6.0).view(2, 3).add(t).sin())
        return nn.utils.parameters_to_vector(self.net.parameters())


CHANGES = {
    "scheduler": lambda it: torch.optim.lr_scheduler.ConstantLR(it.optimizer, 0.1),
    "optimizer state": lambda it: it.optimizer.load_state_dict(
        NormalizedTDLambda(it.net.parameters()).state_dict()
    ),
    "frozen weight": lambda it: it.net[0].weight.requires_grad_(False),
    "training mode": lambda it: it.net.train(),
    "attribute": lambda it: setattr(it.net[1], "negative_slope", 0.7),
    "submodule": lambda it: it.net.__setitem__(1, nn.Tanh()),
    "buffer": lambda it: setattr(it.net[2], "running_mean", torch.ones(4)),
    "data": lambda it: setattr(it.net[3].weight, "data", torch.ones(1, 4)),
    "hook": lambda it: it.net[0].register_forward_hook(lambda module, inputs, output: output * 2),
    "gradient hook": lambda it: it.net[0].weight.register_hook(torch.zeros_like),
    "tensor": lambda it: setattr(it, "target", torch.tensor(-3.0)),
    "array": lambda it: it.shift.fill(2),
    "global": lambda it: SETTINGS.update(bonus=5.0),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_followed(change, monkeypatch):
    results = []
    for mode in (False, "tape"):
        monkeypatch.setitem(SETTINGS, "bonus", 0.0)
        learner = Learner(mode)
        learner.run(range(3))
        CHANGES[change](learner)
        results.append(learner.run(range(3, 7)))
    assert_close(*results, rtol=1e-4, atol=1e-5)
    assert learner.step._variants


def test_what_the_step_does_not_use_may_change_freely():
    learner = Learner("tape")
    learner.run(range(1))
    seconds = learner.step.seconds
    learner.run(range(9))
    assert learner.step.seconds == seconds


def test_a_nan_is_found_in_state_that_was_loaded():
    learner = Learner("tape")
    learner.run(range(2))
    learner.optimizer.load_state_dict(learner.optimizer.state_dict())
    learner.step(torch.full((2, 3), torch.nan))
    with pytest.raises(FloatingPointError):
        learner.optimizer.check_finite()


@pytest.fixture
def instant_compiler(monkeypatch):
    """Stands in for Inductor, and lists the graphs that it is given."""
    graphs = []

    def load(graph, recompute):
        graphs.append(graph)
        return torch.no_grad()(lambda inputs: graph.module(*inputs))

    monkeypatch.setattr(inductor, "load_or_build", load)
    return graphs


def test_a_number_that_keeps_changing_is_refused_or_runs_eagerly(instant_compiler, caplog):
    def scheduled(mode):
        learner = Learner(mode)
        for t in range(8):
            weights = learner.run([t])
            learner.optimizer.param_groups[0]["lr"] *= 0.5
        return weights

    assert_close(scheduled("auto"), scheduled(False))
    assert "['lr'] keeps changing: make it a tensor" in caplog.text
    with pytest.raises(CompileError, match="keeps changing"):
        scheduled(True)


@pytest.mark.parametrize(
    "kind",
    [
        float,
        int,
        np.float32,
        lambda x: np.full(2, x, np.float32),
        lambda x: [x, 0.5],
        lambda x: [torch.tensor(x)],
    ],
)
def test_numbers_arrays_and_lists_are_inputs(kind, instant_compiler):
    step = CompiledStep(lambda x: 2 * (x[0] if isinstance(x, tuple) or x.ndim else x))
    assert [step(kind(x)).item() for x in (1.0, 2.0, 3.0)] == [2, 4, 6]
    assert len(instant_compiler) == 1


def test_a_step_may_branch_on_a_number_or_a_flag(instant_compiler):
    step = CompiledStep(lambda x, scale, count, flag: sum([x] * count) * (scale if flag else -scale))
    calls = [(0.5, 2, True), (1.5, 2, True), (1.0, 3, False)]
    assert [step(torch.ones(()), *numbers).item() for numbers in calls] == [1, 3, -3]
    assert len(instant_compiler) == 2


def stateful_steps():
    box = types.SimpleNamespace(total=torch.zeros(()))
    seen = []
    generator = np.random.default_rng(0)
    count = 0

    def counts(x):
        nonlocal count
        count += 1
        return x * count

    def assigns(x):
        box.total = box.total + x
        return box.total

    random.seed(0)
    return {
        "count": counts,
        "box.total": assigns,
        "seen": lambda x: seen.append(0) or x * len(seen),
        "generator": lambda x: x * generator.random(),
        "a global random generator": lambda x: x * random.random(),
    }


@pytest.mark.parametrize("name", stateful_steps())
def test_python_that_would_run_only_once_is_not_frozen(name, caplog):
    results = []
    for mode in (False, "auto"):
        step = CompiledStep(stateful_steps()[name], mode)
        results.append([step(torch.ones(())).item() for _ in range(5)])
    assert results[0] == results[1]
    assert f"it changes {name}" in caplog.text
    step = CompiledStep(stateful_steps()[name])
    with pytest.raises(CompileError, match="in Python"):
        [step(torch.ones(())) for _ in range(2)]


def test_a_torch_optimizer_sets_itself_up_and_is_then_traced():
    results = []
    for mode in (False, "tape"):
        weight = torch.ones(3, requires_grad=True)
        optimizer = torch.optim.Adam([weight], lr=0.1, foreach=False)

        def learn(x, weight=weight, optimizer=optimizer):
            (weight * x).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()

        step = CompiledStep(learn, mode)
        for t in range(4):
            step(torch.arange(3.0) + t)
        results.append(weight)
    assert_close(*results)
    assert step._variants
