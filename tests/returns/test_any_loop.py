"""Time on any axis, and Retrace from log-probabilities."""

import math
from functools import partial

import pytest
import torch

from torchtrace import returns


def drawn(seed, *shape):
    generator = torch.Generator().manual_seed(seed)
    *numbers, ending = torch.rand(6, *shape, generator=generator, dtype=torch.float64)
    return numbers, dict(terminated=ending < 0.15, truncated=ending > 0.85)


@pytest.mark.parametrize("n", [1, 3, None])
@pytest.mark.parametrize(("c_max", "exponent"), [(1.0, 1.0), (None, 1.0), (1.0, 0.5), (1.0, 0.0)])
def test_continuous_retrace_equals_its_definition(n, c_max, exponent):
    (reward, value, q, log_pi, log_mu), flags = drawn(0, 40)

    def target(t, steps_left):
        if flags["terminated"][t]:
            return reward[t]
        if flags["truncated"][t] or steps_left == 1 or t == 39:
            return reward[t] + 0.9 * value[t]
        carry = min(c_max or math.inf, math.exp(log_pi[t] - log_mu[t]) ** exponent)
        return reward[t] + 0.9 * (value[t] + 0.8 * carry * (target(t + 1, steps_left - 1) - q[t]))

    options = dict(gamma=0.9, lam=0.8, n=n, c_max=c_max, exponent=exponent)
    found = returns.continuous_retrace(reward, value, q, log_pi, log_mu, **flags, **options)
    torch.testing.assert_close(found, torch.stack([target(t, n or math.inf) for t in range(40)]))


@pytest.mark.parametrize(
    ("function", "count"),
    [
        (partial(returns.n_step_return, gamma=0.9, n=3), 2),
        (partial(returns.lambda_return, gamma=0.9, lam=0.8), 2),
        (partial(returns.gae, gamma=0.9, lam=0.8), 3),
        (partial(returns.vtrace, gamma=0.9), 5),
        (partial(returns.continuous_retrace, gamma=0.9), 5),
        (partial(returns.importance_weights, n=3), 2),
    ],
)
@pytest.mark.parametrize("time_dim", [0, 1, -2])
def test_time_may_lie_on_any_axis(function, count, time_dim):
    numbers, flags = drawn(1, 7, 7, 7)
    moved = {name: flag.movedim(-1, time_dim) for name, flag in flags.items()}
    found = function(*(x.movedim(-1, time_dim) for x in numbers[:count]), **moved, time_dim=time_dim)
    torch.testing.assert_close(found, function(*numbers[:count], **flags).movedim(-1, time_dim))


@pytest.mark.parametrize("method", [returns.sarsa, returns.tree_backup, returns.retrace, returns.peng])
def test_a_trajectory_may_have_time_first(method):
    (reward, q, mu, lam, _), flags = drawn(2, 6, 6)
    next_q = torch.stack([q, 1 - q], -1)
    fields = dict(
        reward=reward, next_q=next_q, next_pi=next_q, next_action=(mu > 0.5) * 1, next_mu=mu, **flags
    )
    time_first = returns.Trajectory(**{name: x.transpose(0, 1) for name, x in fields.items()})
    expected = method(returns.Trajectory(**fields), gamma=0.9, lam=lam)
    torch.testing.assert_close(method(time_first, gamma=0.9, lam=lam.T, time_dim=0), expected.T)
