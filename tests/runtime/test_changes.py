"""A compiled step gives the eager result, or refuses. The tape shares all of this with machine code."""

import random
import types
from collections import deque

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
    assert learner.step._backend.mode == "tape"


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

    def load(graph, **_):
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
    step = CompiledStep(
        lambda x: torch.full((), 2.0) * (x[0] if isinstance(x, tuple) or getattr(x, "ndim", 0) else x)
    )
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
    assert step._backend.mode == "tape"


@pytest.mark.parametrize(
    ("function", "calls"),
    [
        (lambda x, n: x * 10**-n, [2, 3]),
        (lambda x, now: x * (now - 1700000000.0), [0.0, 1700000001.0]),
        (lambda x, gamma: (1 - gamma) * x, [0.5, 0.99999999]),
        (lambda x, gamma: x.double() * gamma, [0.99, 0.1]),
        (lambda x, n: x * {1: 5.0, 2: 7.0}.get(n, 1.0), [1, 2]),
        (lambda x, n: x * isinstance(n, float), [1.0, 2.0]),
        (lambda x, reward: torch.tensor([reward, 1.0]) @ torch.stack([x, x]), [1.0, 2.0]),
        (
            lambda x, parts: {"z": torch.cat(list(parts.values())), "a": x},
            [{"z": torch.ones(1), "a": torch.zeros(1)}],
        ),
        (lambda x, y: torch.linalg.vector_norm(x * y, dtype=torch.float64), [torch.ones(3)]),
    ],
)
def test_arguments_mean_what_they_do_eagerly(function, calls):
    step, x = CompiledStep(function, "tape"), torch.ones(())
    for argument in calls:
        result, expected = step(x, argument), function(x, argument)
        assert_close(result, expected, rtol=1e-6, atol=0)
        assert not isinstance(result, dict) or list(result) == list(expected)
    assert step._backend.mode == "tape"


def test_a_name_that_matches_by_chance_may_change(instant_compiler):
    class Trainer:
        def __init__(self):
            self.step, self.obs, self.inner = 0, torch.zeros(1), types.SimpleNamespace(step=lambda x: x + 1)

        def learn(self, batch):
            return self.inner.step(batch["obs"])

    trainer = Trainer()
    step = CompiledStep(trainer.learn)
    for trainer.step in range(9):
        trainer.obs = torch.full([1], trainer.step)
        assert step({"obs": trainer.obs}) == trainer.step + 1
    assert len(instant_compiler) == 1


def test_a_counter_that_matters_only_later_is_still_followed():
    clock = types.SimpleNamespace(steps=0)
    step, results = CompiledStep(lambda x: x * (clock.steps > 6), "tape"), []
    for clock.steps in range(9):
        results.append(step(torch.ones(())).item())
    assert results == [0] * 7 + [1] * 2


def test_training_and_evaluation_may_take_turns(instant_compiler):
    net = nn.BatchNorm1d(1)
    step = CompiledStep(net)
    for turn in range(12):
        net.train(turn % 2 == 0)
        assert (step(torch.tensor([[1.0], [3.0]])).sum().abs() < 1e-4) == net.training
    assert len(instant_compiler) == 2


def other_hard_steps():
    weight, table, source = torch.full([2], 2.0, requires_grad=True), torch.ones(1), iter([1.0, 2, 3, 4])
    holder, recent = types.SimpleNamespace(), deque([0] * 2000, 2000)

    def clamps(x):
        weight.data = (weight.data * 0.5).clamp(max=3)
        return x * weight.sum()

    def descends(x):
        weight.data -= x
        return weight.sum()

    def names(x):
        setattr(holder, f"h{0}", getattr(holder, f"h{0}", 0) + x)
        return getattr(holder, f"h{0}")

    return {
        "assigns data": clamps,
        "changes data": descends,
        "reads a list": lambda x: x * table.add_(1).tolist()[0],
        "makes a tensor": lambda x: x * torch.tensor([table.add_(1)[0], 1.0]).sum(),
        "makes a name": names,
        "advances": lambda x: x * next(source),
        "fills a long queue": lambda x: recent.append(recent[-1] + 1) or x * recent[-1],
    }


@pytest.mark.parametrize("name", other_hard_steps())
def test_other_hard_steps_give_the_eager_result(name):
    steps = [CompiledStep(other_hard_steps()[name], mode) for mode in (False, "tape")]
    eager, taped = ([step(torch.ones(())).item() for _ in range(4)] for step in steps)
    assert eager == taped


def test_an_argument_may_be_the_state_itself():
    total = torch.zeros(1)
    step = CompiledStep(lambda x: (x.add_(1), total.add_(10))[1].clone(), "tape")
    assert [step(total).item() for _ in range(3)] == [11, 22, 33]
