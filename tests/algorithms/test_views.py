"""The corrected and emphatic traces, with networks in float64, against their forward views."""

import pytest
import torch
from torch.testing import assert_close

from tests import runs

pytestmark = pytest.mark.usefixtures("float64")
GAMMA, LAM, TINY, H_STEP, BETA = 0.9, 0.7, 1e-9, 0.5, 0.3
PLAIN = "env=CartPole-v1 net=mlp net.hidden=[5] normalize.observations=false max_grad_norm=null optimizer=sgd"
PLAIN += f" gamma={GAMMA} lam={LAM} lr_final=1"
CONTROL = "normalize.rewards=false epsilon.start=0.6 epsilon.end=0.6"
OFF_POLICY, RATIOS = "behaviour_probs=[0.4,0.6] target_probs=[0.7,0.3]", (0.7 / 0.4, 0.3 / 0.6)
CORRECTED = f"h_step={H_STEP} beta={BETA}"
endings = pytest.mark.parametrize("ending", ["", "env_kwargs.max_episode_steps=6"])


def frozen_episodes(options):
    """Yield an episode, each network's outputs along it, and the weights with the sum of their updates."""
    run = runs.start(f"{PLAIN} {options} lr={TINY}")
    for weight in runs.state(run).weights.values():
        weight.normal_(0, 0.5)
    for seed in range(3):
        weights = {key: w.clone().requires_grad_() for key, w in runs.state(run).weights.items()}
        steps = runs.episode(run, seed)
        obs = torch.cat([now.obs for now, _ in steps]).double()
        outputs = [network(weights, obs) for network in run.agent.networks]
        yield (
            steps,
            outputs,
            weights,
            {k: (w - weights[k]) / TINY for k, w in runs.state(run).weights.items()},
        )


def assert_updates(objective, weights, updates):
    grads = torch.autograd.grad(objective, list(weights.values()))
    assert_close(updates, dict(zip(weights, grads, strict=True)), rtol=1e-4, atol=1e-4)


def corrected(values, targets, h, weights, steps, gaps=None):
    """Its gradient is Σ (G − v)∇v − h∇G for w, and Σ (G − v − h)∇h − βθ for θ."""
    gaps = (targets - values if gaps is None else gaps).detach()
    size = sum(weight.square().sum() for key, weight in weights.items() if key.startswith("h."))
    for_h = ((gaps - h.detach()) * h).sum() - (len(steps) - 1) * BETA / 2 * size
    return (gaps * values - h.detach() * targets).sum() + H_STEP * for_h


@endings
def test_qrc_equals_its_forward_view(ending):
    for steps, (q, h), weights, updates in frozen_episodes(f"algo=qrc_lambda {CONTROL} {CORRECTED} {ending}"):
        actions, targets = [action for _, action in steps[:-1]], []
        for t in reversed(range(1, len(steps))):
            (now, action), later = steps[t], q[t].max()
            if targets and action == q[t].argmax():
                later = (1 - LAM) * later + LAM * targets[0]
            targets.insert(0, now.reward[0] + GAMMA * later * ~now.terminated[0])
        taken = range(len(actions)), actions
        assert_updates(corrected(q[taken], torch.stack(targets), h[taken], weights, steps), weights, updates)


def per_decision(steps, v):
    """Each step's ρ(G − v), and a return whose gradient is that of its ρG."""
    gaps, targets = [0], [None]
    for t in reversed(range(1, len(steps))):
        now, ratio = steps[t][0], RATIOS[steps[t - 1][1]]
        later = v[t] * ~now.terminated[0]
        gaps.insert(0, ratio * (now.reward[0] + GAMMA * later - v[t - 1] + GAMMA * LAM * gaps[0]))
        later = later if targets[0] is None else (1 - LAM) * later + LAM * targets[0]
        targets.insert(0, ratio * GAMMA * later)
    return torch.stack(gaps[:-1]).detach(), torch.stack(targets[:-1])


@endings
def test_tdrc_equals_its_forward_view(ending):
    options = f"algo=tdrc_lambda {OFF_POLICY} {CORRECTED} {ending}"
    for steps, (v, h), weights, updates in frozen_episodes(options):
        gaps, targets = per_decision(steps, v[:, 0])
        assert_updates(corrected(v[:-1, 0], targets, h[:-1, 0], weights, steps, gaps), weights, updates)


@endings
def test_emphatic_td_equals_its_forward_view(ending):
    for steps, (v,), weights, updates in frozen_episodes(f"algo=emphatic_td {OFF_POLICY} {ending}"):
        ratios = torch.tensor([RATIOS[action] for _, action in steps])
        follow_on = [sum((GAMMA * ratios[k:t]).prod() for k in range(t + 1)) for t in range(len(steps) - 1)]
        emphasis = LAM + (1 - LAM) * torch.stack(follow_on)
        assert_updates((emphasis * per_decision(steps, v[:, 0])[0] * v[:-1, 0]).sum(), weights, updates)


@pytest.mark.parametrize(
    "others",
    ["", "num_envs=3", "net=rtu net.units=3", "env=tests.tasks:Lottery-v0 env_kwargs.space=float64"],
)
def test_qrc_with_no_h_is_q_lambda(others):
    def learned(options):
        chosen = {option.partition("=")[0]: option for option in f"{PLAIN} {CONTROL} {options}".split()}
        if "h_step" not in chosen:
            del chosen["max_grad_norm"]
        run = runs.build(" ".join(chosen.values()) + " lr=0.01")
        return runs.advance(run, 60), {k: w for k, w in runs.state(run).weights.items() if k[0] != "h"}

    plain = learned(f"algo=q_lambda optimizer=td_lambda {others}")
    assert_close(learned(f"algo=qrc_lambda h_step=0 {others}"), plain, rtol=1e-9, atol=1e-9)
