"""Each rule against its equations, and the traces against their forward views."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests import oracles
from torchtrace import Intentional, NormalizedTDLambda, ObGD, StreamX, TDLambda

seeds = st.integers(0, 2**32)


def learn(optimizer, route, value, target, **arguments):
    optimizer.zero_grad()
    if route == "td_loss":
        optimizer.td_loss(value, target, **arguments).backward()
        optimizer.step()
    else:
        value.backward()
        optimizer.step(td_error=target - value, value=value, **arguments)


def split_weights(start):
    """A linear model in three parameters, so that inner products must span them."""
    return [torch.tensor(part, requires_grad=True) for part in np.split(start, [1, 3])]


routes = pytest.mark.parametrize("route", ["td_loss", "td_error"])


@routes
@given(seeds, st.floats(0, 1), st.booleans())
def test_linear_dutch_traces_equal_the_online_lambda_return(route, seed, lam, grouped):
    rng = np.random.default_rng(seed)
    expected = rng.normal(size=5)
    params = split_weights(expected)
    rates = [0.1, 0.03, 0.06] if grouped else [0.1] * 3
    groups = [{"params": [p], "lr": lr} for p, lr in zip(params, rates, strict=True)] if grouped else params
    optimizer = TDLambda(groups, lr=0.1, gamma=0.9, lam=lam, trace="dutch")
    for terminates in (False, True):
        features, rewards = rng.normal(size=(7, 5)), rng.normal(size=6)
        features[-1] *= not terminates
        history = oracles.online_lambda_return(
            features, rewards, expected, np.repeat(rates, [1, 2, 2]), 0.9, lam
        )
        for t, expected in enumerate(history):
            value, next_value = torch.tensor(features[t : t + 2]) @ torch.cat(params)
            learn(optimizer, route, value, rewards[t] + 0.9 * next_value, next_value=next_value, done=t == 5)
            np.testing.assert_allclose(torch.cat(params).detach(), expected, rtol=0, atol=1e-10)


def normalized(trace):
    def rule(memory, t, g, delta, d, drift):
        memory["nu"] = 0.999 * memory.get("nu", 0) + 0.001 * g**2
        precondition = 1 / (np.sqrt(memory["nu"] / (1 - 0.999**t)) + 1e-8)
        rate, e = 0.2 * precondition / (g @ (precondition * g)), memory["z"]
        if trace == "accumulating":
            memory["z"] = d * e + rate * g
            return delta * memory["z"]
        memory["z"] = d * e + (1 - d * e @ g) * rate * g
        return (delta + drift) * memory["z"] - drift * rate * g

    return rule


def accumulating(memory, t, g, delta, d, drift):
    memory["z"] = d * memory["z"] + g
    return 0.1 * delta * memory["z"]


def replacing(memory, t, g, delta, d, drift):
    memory["z"] = np.array([new or d * old for new, old in zip(g, memory["z"], strict=True)])
    return 0.1 * delta * memory["z"]


def stream_x(memory, t, g, delta, d, drift):
    memory["z"] = d * memory["z"] + g
    memory["m"] = np.maximum(0.99995 * memory.get("m", 0), abs(delta * memory["z"]))
    return 3e-4 * delta * memory["z"] / (memory["m"] + 1e-8)


def obgd(memory, t, g, delta, d, drift):
    memory["z"] = d * memory["z"] + g
    return 0.03 * delta * memory["z"] / max(1, 0.03 * 2 * max(abs(delta), 1) * abs(memory["z"]).sum())


def intentional(actor):
    def rule(memory, t, g, delta, d, drift):
        def average(name, decay, sample):
            memory[name] = decay * memory.get(name, 0) + (1 - decay) * sample
            return memory[name] / (1 - decay**t)

        z = memory["z"] = d * memory["z"] + g
        precondition = 1 / (np.sqrt(average("nu", 0.999, g**2)) + 1e-8)
        s, bound = (
            average("s", 0.99 * 0.8, g @ (precondition * g)),
            1.2 * average("c", 0.9998, delta**2) ** 0.5,
        )
        delta = np.clip(delta, -bound, bound)
        delta = delta / average("a", 0.9998, abs(delta)) if actor else delta
        return 0.25 * delta * precondition * z / max((s * z @ (precondition * z)) ** 0.5, 1e-8)

    return rule


RULES = {
    "stream_x": (StreamX, stream_x),
    "obgd": (lambda params: ObGD(params, 0.03), obgd),
    "intentional": (lambda params: Intentional(params, clip=1.2), intentional(False)),
    "intentional actor": (lambda params: Intentional(params, clip=1.2, actor=True), intentional(True)),
    "replacing": (lambda params: TDLambda(params, 0.1, trace="replacing"), replacing),
    "accumulating": (lambda params: TDLambda(params, 0.1), accumulating),
    "normalized": (NormalizedTDLambda, normalized("accumulating")),
    "normalized dutch": (lambda params: NormalizedTDLambda(params, trace="dutch"), normalized("dutch")),
}


@routes
@pytest.mark.parametrize("name", RULES)
@given(seed=seeds)
def test_rules_follow_their_equations(name, route, seed):
    rng = np.random.default_rng(seed)
    expected = rng.normal(size=5)
    params = split_weights(expected)
    build, rule = RULES[name]
    optimizer, memory, old_value = build(params), {"z": np.zeros(5)}, 0
    for t in range(1, 9):
        g = rng.normal(size=5) * [1, 1, 1, *rng.integers(2, size=2)]
        delta, next_value = rng.normal(size=2) * 3
        carry, done = rng.choice([0, 0.5, 1, 1]), rng.random() < 0.2
        value = torch.tensor(g) @ torch.cat(params)
        learn(optimizer, route, value, value.item() + delta, carry=carry, done=done, next_value=next_value)
        expected = expected + rule(memory, t, g, delta, 0.99 * 0.8 * carry, value.item() - old_value)
        memory["z"], old_value = memory["z"] * (not done), next_value
        np.testing.assert_allclose(torch.cat(params).detach(), expected, rtol=1e-9, atol=1e-10)


@pytest.mark.parametrize("scale", [1e-3, 1.0, 1e3])
def test_normalized_corrects_its_share_of_the_error_at_any_feature_scale(scale):
    weights, features = torch.zeros(6, requires_grad=True), scale * torch.randn(6)
    learn(NormalizedTDLambda([weights], lr=0.25, lam=0), "td_loss", weights @ features, 8.0)
    assert (weights @ features).item() == pytest.approx(2, rel=1e-4)


@pytest.mark.parametrize("scale", [0.0, 1e-30, 1e-8, 1e-4])
def test_a_vanishing_gradient_takes_no_giant_step(scale):
    weights = torch.zeros(4, requires_grad=True)
    optimizer = NormalizedTDLambda([weights], lam=0)
    for _ in range(5):
        learn(optimizer, "td_loss", weights.sum(), 0.0)
    learn(optimizer, "td_loss", scale * weights.sum(), 1.0)
    assert weights.abs().max() < 0.01


@routes
@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        pytest.param([(0, {"done": True}), (1, {"done": True})], [0, 0.5], id="time limit"),
        pytest.param([(0, {}), (1, {"done": True})], [0.25, 0.5], id="last reward"),
        pytest.param([(0, {}), (1, {"carry": 0}), (1, {"done": True})], [0, 0.75, 0.5], id="Watkins's cut"),
    ],
)
def test_worked_tables(route, steps, expected):
    # A parameter for each state, so all but one have no gradient at each step.
    table = [torch.zeros((), requires_grad=True) for _ in steps]
    optimizer = TDLambda(table, lr=0.5, gamma=0.5, lam=1)
    for value, (reward, arguments) in zip(table, steps, strict=True):
        learn(optimizer, route, value, reward, **arguments)
    assert [value.item() for value in table] == expected


def test_a_decaying_trace_reaches_zero():
    weight = torch.zeros(1, requires_grad=True)
    optimizer = TDLambda([weight], lr=0.1, gamma=1, lam=0.8)
    learn(optimizer, "td_error", weight.sum(), 0.0)
    optimizer.zero_grad()
    for _ in range(500):
        optimizer.step(td_error=0.0)
    assert optimizer.state[weight]["trace"] == 0
