"""Vector actions and rewards, extras, history and ``extend``, against a plain list of the same steps."""

import io

import numpy as np
import pytest
import torch

from torchtrace import NStepReplayBuffer, returns

CAPACITY, GAMMA = 23, 0.9
pytestmark = pytest.mark.parametrize(("seed", "n"), [(0, 1), (1, 3), (2, 5), (3, 40)])


def logged(seed, reward_shape=(), count=60):
    """Columns of steps whose episodes end by termination, by a time limit, or with no flag."""
    rng = np.random.default_rng(seed)
    obs, next_obs = rng.normal(size=(2, count, 3)).astype(np.float32)
    ending = rng.choice(4, count, p=[0.76, 0.08, 0.08, 0.08])
    obs[1:] = np.where(ending[:-1, None] == 0, next_obs[:-1], obs[1:])
    columns = dict(
        obs=obs,
        action=rng.normal(size=(count, 2)).astype(np.float32),
        reward=rng.integers(-4, 5, (count, *reward_shape)).astype(np.float32),
        next_obs=next_obs,
        terminated=ending == 1,
        truncated=ending == 2,
        extras=np.arange(count) * 10,
    )
    return columns, ending > 0


def filled(columns, n, how):
    buffer, count = NStepReplayBuffer(CAPACITY, n=n, gamma=GAMMA), len(columns["obs"])
    if how == "add":
        for t in range(count):
            buffer.add(**{name: column[t] for name, column in columns.items()})
    else:
        for part in np.array_split(np.arange(count), how):
            buffer.extend(**{name: column[part] for name, column in columns.items()})
    return buffer, range(count - CAPACITY, count)


def window(start, n, ends):
    steps = [start]
    while len(steps) < n and not ends[steps[-1]] and steps[-1] + 1 < len(ends):
        steps.append(steps[-1] + 1)
    return steps


@pytest.mark.parametrize("how", ["add", 1, 7])
@pytest.mark.parametrize("reward_shape", [(), (2,)])
def test_n_step_equals_its_definition(seed, n, how, reward_shape):
    columns, ends = logged(seed, reward_shape)
    buffer, starts = filled(columns, n, how)
    batch = buffer.windows(starts)
    reward, discount, last_obs = batch.n_step()
    for row, start in enumerate(starts):
        steps = window(start, n, ends)
        total = sum(GAMMA**k * columns["reward"][t] for k, t in enumerate(steps))
        np.testing.assert_allclose(reward[row], total, atol=1e-5)
        is_over = columns["terminated"][steps[-1]]
        assert discount[row].item() == pytest.approx(0 if is_over else GAMMA ** len(steps))
        assert is_over or last_obs[row].tolist() == columns["next_obs"][steps[-1]].tolist()
        assert batch.valid[row].tolist() == [k < len(steps) for k in range(batch.valid.shape[1])]
    for name in ("obs", "action", "extras"):
        assert getattr(batch, name).tolist() == columns[name][starts].tolist()


@pytest.mark.parametrize("how", ["add", 7])
def test_history_stops_at_the_episodes_start_and_the_oldest_step(seed, n, how):
    columns, ends = logged(seed)
    buffer, starts = filled(columns, n, how)
    history = buffer.windows(starts, history=4).history
    for row, start in enumerate(starts):
        for place, t in enumerate(range(start - 4, start)):
            is_valid = t >= starts[0] and not ends[t:start].any()
            assert history.valid[row, place] == is_valid
            for name in ("obs", "action", "reward", "extras") if is_valid else ():
                assert getattr(history, name)[row, place].tolist() == columns[name][t].tolist()


def test_state_value_targets_equal_their_definition(seed, n):
    columns, ends = logged(seed)
    buffer, starts = filled(columns, n, 1)
    targets = buffer.windows(starts).targets(returns.lambda_return, lambda obs: obs.sum(-1), lam=0.7)
    values = columns["next_obs"].sum(-1) * ~columns["terminated"]
    for target, start in zip(targets, starts, strict=True):
        steps = window(start, n, ends)
        expected = values[steps[-1]]
        for t in reversed(steps):
            expected = columns["reward"][t] + GAMMA * (0.3 * values[t] + 0.7 * expected)
        assert target.item() == pytest.approx(expected, abs=1e-4)


def test_a_saved_buffer_gives_the_same_last_only_samples(seed, n):
    buffer, _ = filled(logged(seed, (2,))[0], n, 7)
    file, loaded = io.BytesIO(), NStepReplayBuffer(CAPACITY, n=n, gamma=GAMMA)
    torch.save(buffer.state_dict(), file)
    loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    whole, brief = buffer.sample(50), loaded.sample(50, last_only=True)
    torch.testing.assert_close(*((b.action, b.extras, *b.n_step()) for b in (whole, brief)))
