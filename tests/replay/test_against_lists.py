"""Drives the buffer with random experience, beside plain lists of episodes."""

from functools import partial

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests import oracles
from torchtrace import NStepReplayBuffer, Softmax, returns

METHODS = {
    **{
        name: getattr(returns, name)
        for name in ("sarsa", "expected_sarsa", "tree_backup", "retrace", "watkins", "peng")
    },
    **{form: partial(returns.q_sigma, form=form, sigma=0.3) for form in ("control_variate", "sampled")},
}
ACTIONS = 3


class Stream:
    """One environment, with stacked Dict observations, random ends and unannounced resets."""

    def __init__(self, rng, stack, end_rate):
        self.rng, self.depth, self.end_rate = rng, stack or 1, end_rate
        self.reset()

    def reset(self):
        frame = self.rng.normal(size=2)
        padding = [frame, 0 * frame, self.rng.normal(size=2)][self.rng.integers(3)]
        self.frames, self.episode = [padding] * (self.depth - 1) + [frame], []
        self.mask, self.ended = np.ones(ACTIONS, bool), False

    def observe(self):
        frames = np.array(self.frames[-self.depth :])
        return {"real": frames, "sign": (frames > 0).astype(np.uint8)}

    def step(self):
        rng, obs = self.rng, self.observe()
        action = rng.choice(np.flatnonzero(self.mask))
        self.frames.append(rng.normal(size=2))
        self.mask = rng.permutation([True, *(rng.random(ACTIONS - 1) < 0.7)])
        terminated, truncated, self.ended = rng.random(3) < self.end_rate
        self.ended |= terminated or truncated
        step = dict(
            obs=obs, action=action, reward=rng.normal(), next_obs=self.observe(), mu=rng.uniform(0.2, 1)
        )
        self.episode.append(
            {**step, "terminated": terminated, "truncated": truncated, "next_mask": self.mask}
        )
        return self.episode[-1]


def network(obs):
    inputs = (torch.as_tensor(obs["real"]) + torch.as_tensor(obs["sign"])).flatten(1)
    return inputs @ torch.arange(inputs.shape[1] * ACTIONS).double().sin().view(-1, ACTIONS)


def expected_target(name, episode, start, n):
    moves = []
    for t in range(start, min(start + (n or len(episode)), len(episode))):
        step, is_last = episode[t], t == len(episode) - 1
        following = step if is_last else episode[t + 1]
        allowed = np.flatnonzero(step["next_mask"])
        q = network({key: value[None] for key, value in step["next_obs"].items()})[0].numpy()[allowed]
        ahead = (
            q,
            np.exp(q) / np.exp(q).sum(),
            np.searchsorted(allowed, following["action"]),
            following["mu"],
        )
        moves.append(
            oracles.Move(step["reward"], step["terminated"], is_last, *ahead, gamma=0.9, lam=0.8, sigma=0.3)
        )
    return oracles.action_value_return(name, moves)


def stacked(rows):
    return (
        {key: stacked([row[key] for row in rows]) for key in rows[0]}
        if isinstance(rows[0], dict)
        else np.array(rows)
    )


@settings(max_examples=80)
@given(
    seed=st.integers(0, 2**32),
    capacity=st.integers(1, 40),
    n=st.none() | st.integers(1, 6),
    envs=st.integers(1, 3),
    stack=st.none() | st.integers(1, 4),
    end_rate=st.sampled_from([0.02, 0.1, 0.4]),
)
def test_every_window_of_every_method(seed, capacity, n, envs, stack, end_rate):
    rng = np.random.default_rng(seed)
    buffer = NStepReplayBuffer(
        capacity, n, 0.9, seed, num_envs=envs, autoreset_mode="disabled", frame_stack=stack
    )
    streams, stored = [Stream(rng, stack, end_rate) for _ in range(envs)], []
    for _ in range(rng.integers(1, 70)):
        steps, active = [], []
        for stream in streams:
            # A stream may sit out a step between episodes, as in next-step autoreset.
            active.append(not stream.ended or rng.random() < 0.5)
            if stream.ended and active[-1]:
                stream.reset()
            steps.append(stream.step() if active[-1] else stream.episode[-1])
            stored += [(stream.episode, len(stream.episode) - 1)] * active[-1]
        buffer.add(**stacked(steps), active=np.array(active))

    kept = range(max(len(stored) - capacity, 0), len(stored))
    assert len(buffer) == len(kept)
    assert set(buffer.sample(30 * capacity).indices.tolist()) == set(kept)
    batch, first_steps = buffer.windows(kept), stacked([episode[t] for episode, t in stored[kept.start :]])
    np.testing.assert_array_equal(batch.obs["real"], first_steps["obs"]["real"])
    np.testing.assert_array_equal(batch.action, first_steps["action"])
    assert batch.obs["sign"].dtype == torch.uint8
    for name, method in METHODS.items():
        expected = [expected_target(name, *stored[index], n) for index in kept]
        np.testing.assert_allclose(batch.targets(method, network, Softmax(), lam=0.8), expected, rtol=1e-9)
