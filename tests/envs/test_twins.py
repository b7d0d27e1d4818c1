"""Tensor environments, against Gymnasium's own."""

from collections import Counter

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.envs.classic_control import CartPoleEnv
from gymnasium.envs.toy_text import FrozenLakeEnv

from tests import runs
from torchtrace.draws import Random
from torchtrace.envs import TensorEnv
from torchtrace.envs.twins import find_twin
from torchtrace.errors import UsageError


def randoms(count):
    return torch.arange(count) * 1000


@pytest.mark.parametrize(
    ("name", "kwargs"),
    [
        ("CartPole-v1", {}),
        ("CartPole-v1", {"sutton_barto_reward": True}),
        ("Acrobot-v1", {}),
        ("MountainCar-v0", {}),
        ("MountainCar-v0", {"goal_velocity": 0.02}),
        ("Pendulum-v1", {"g": 5.0}),
    ],
)
def test_a_classic_twin_makes_gymnasiums_steps(name, kwargs):
    env, ends = gym.make(name, **kwargs).unwrapped, 0
    twin = find_twin(env, trusts_tables=False)
    env.reset(seed=0), env.action_space.seed(0)
    for step in range(900):
        state = torch.tensor(np.array(env.state, np.float64))
        # Pumping energy in reaches the goals, the walls and the limits on speed.
        pumps = name != "CartPole-v1" and step % 10
        push = np.sign(state[-1].item())
        action = (
            (np.float32([3 * push]) if "Pend" in name else int(push) + 1)
            if pumps
            else env.action_space.sample()
        )
        obs, reward, terminated, _, _ = env.step(action)
        state, our_reward, our_end = twin.transition(state, torch.as_tensor(action), None)
        np.testing.assert_allclose(state, np.array(env.state, float), atol=1e-7)
        np.testing.assert_allclose(twin.observe(state), obs, rtol=1e-6, atol=1e-6)
        assert (float(our_reward), bool(our_end)) == (pytest.approx(reward, rel=1e-6), terminated)
        ends += terminated and bool(env.reset())
    assert ends or name == "Pendulum-v1"

    ours = torch.vmap(lambda position: twin.initial_state(Random(position)))(randoms(2000)).numpy()
    theirs = np.array([env.reset() and env.state for _ in range(2000)])
    shares = [0, 0.25, 0.5, 0.75, 1]
    gaps = np.abs(np.quantile(ours, shares, 0) - np.quantile(theirs, shares, 0))
    assert (gaps <= 0.06 * np.ptp(theirs, 0)).all()


@pytest.mark.parametrize("name", ["FrozenLake-v1", "CliffWalking-v1", "CliffWalkingSlippery-v1", "Taxi-v4"])
def test_a_tables_twin_has_gymnasiums_outcomes(name):
    env, count = gym.make(name).unwrapped, 1500
    twin, rng = find_twin(env, trusts_tables=False), np.random.default_rng(0)
    env.reset(seed=0)
    for state, action in rng.integers([env.observation_space.n, env.action_space.n], size=(12, 2)).tolist():
        theirs = Counter()
        for _ in range(count if twin.width > 1 else 1):
            env.s = state
            *outcome, _, info = env.step(action)
            theirs[tuple(outcome)] += 1
        given = torch.tensor(state), torch.tensor(action)
        outcomes = torch.vmap(lambda position, given=given: twin.transition(*given, Random(position)))
        ours = Counter(zip(*(part.tolist() for part in outcomes(randoms(theirs.total()))), strict=True))
        assert ours == pytest.approx(theirs, abs=0.06 * count * (twin.width > 1))
        if "action_mask" in info:
            assert twin.allowed_actions(torch.tensor(outcome[0])).tolist() == info["action_mask"].tolist()
    starts = torch.vmap(lambda position: twin.initial_state(Random(position)))(randoms(9000))
    assert starts.unique().tolist() == env.initial_state_distrib.nonzero()[0].tolist()


class Stair(TensorEnv):
    """Action 2 climbs and pays its height; the top ends the episode. The top's action 1 is not allowed."""

    def __init__(self, fault=""):
        self.fault = fault
        self.observation_space = gym.spaces.Dict(height=gym.spaces.Discrete(4), half=gym.spaces.Box(0, 2))
        self.action_space = gym.spaces.Discrete(2, start=1)

    def initial_state(self, random):
        return torch.zeros((), dtype=torch.int64)

    def transition(self, state, action, random):
        state = state + (action - 1) * (5 if self.fault == "class" else 1.0 if self.fault == "dtype" else 1)
        return state, state / (0 if self.fault == "reward" else 1), state == 3

    def observe(self, state):
        return {"height": state, "half": state[None] / 2}

    def allowed_actions(self, state):
        return torch.stack([state != 2, state >= 0])


class Heavy(CartPoleEnv):
    pass


class Listed(FrozenLakeEnv):
    pass


for kind in (Stair, Heavy, Listed):
    gym.register(f"Twins{kind.__name__}-v0", kind, max_episode_steps=5)


@pytest.mark.parametrize("algo", ["sarsa_lambda", "qsigma learning_starts=9 batch_size=4", "nstep_td n=inf"])
@pytest.mark.parametrize("envs", [1, 3])
def test_a_run_is_the_same_inside_the_step_and_through_gymnasium(algo, envs, tmp_path):
    options = f"algo={algo} env=TwinsStair-v0 num_envs={envs} steps=90 log_every=30 evaluation.times=2"
    for twin in ("true", "false"):
        runs.train(f"{options} tensor_env={twin}", tmp_path / twin)
    runs.assert_same_run(tmp_path / "true", tmp_path / "false")
    assert len((tmp_path / "true/episodes.csv").read_text().splitlines()) > 15


def test_no_episode_is_lost_from_the_log():
    run = runs.start("algo=td_lambda +env_kwargs.states=1 tensor_env=true compile=false steps=1500")
    run.advance(1500)
    assert [step for step, _ in run.envs.episodes] == list(range(1, 1501))


@pytest.mark.parametrize(
    ("fault", "message"), [("class", "space lacks"), ("reward", "not finite"), ("dtype", "turns a state's")]
)
def test_a_faulty_tensor_environment_is_refused(fault, message):
    options = f"algo=dqn env=TwinsStair-v0 +env_kwargs.fault={fault} tensor_env=true env=TwinsStair-v0"
    with pytest.raises(UsageError, match=message):
        runs.start(options).advance(20)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("env=TwinsHeavy-v0", "Heavy is not a TensorEnv"),
        ("wrappers=[gymnasium.wrappers.FlattenObservation]", "it has wrappers"),
        ("env=Taxi-v4 +env_kwargs.fickle_passenger=true", "fickle_passenger"),
        ("env=Taxi-v4 log_info=[prob]", "log_info"),
    ],
)
def test_a_task_that_differs_has_no_twin(options, cause):
    assert runs.build(f"{options} steps=1e5").learner.state.envs is None
    with pytest.raises(UsageError, match=cause):
        runs.build(f"{options} tensor_env=true")


def test_an_unknown_table_is_trusted_only_when_asked():
    has_twin = [
        runs.build(f"env=TwinsListed-v0 steps=1e5 tensor_env={twin}").learner.state.envs
        for twin in ("auto", "true")
    ]
    assert list(map(bool, has_twin)) == [False, True]
    assert runs.build("steps=1e5").learner.state.envs


def test_only_the_final_score_is_from_gymnasium(tmp_path, monkeypatch):
    step = CartPoleEnv.step
    monkeypatch.setattr(CartPoleEnv, "step", lambda *args: (step(*args)[0], -7.0, True, False, {}))
    runs.train("algo=q_lambda tensor_env=true compile=false steps=1000 evaluation.times=2", tmp_path)
    first, last = [value for tag, _, value in runs.curves(tmp_path) if tag == "eval/return"]
    assert (first > 8, last) == (True, -7)


def test_a_run_resumes_in_the_kind_of_environment_in_which_it_began(tmp_path):
    options = "algo=q_lambda tensor_env=true steps=90 checkpoint_every=40 evaluation.times=1"
    runs.train(options, tmp_path / "whole")
    runs.crash_and_resume(options, tmp_path / "broken", at=60)
    runs.assert_same_run(tmp_path / "whole", tmp_path / "broken")
    with pytest.raises(UsageError, match="started with one"):
        runs.resume(tmp_path / "whole", steps=99, tensor_env=False)
    assert runs.resume(tmp_path / "whole", steps=99, tensor_env="auto")[0].learner.state.envs


class Slip(TensorEnv):
    """Its mask is in its observation, and a forbidden action costs 1."""

    observation_space = gym.spaces.Dict(action_mask=gym.spaces.MultiBinary(2), time=gym.spaces.Box(0, 9, ()))
    action_space = gym.spaces.Discrete(2)

    def __init__(self, fault=None):
        self.fault = fault

    def initial_state(self, random):
        return torch.zeros(())

    def transition(self, state, action, random):
        if self.fault == "branch" and action == 1:
            state = state + 0
        noise = 0 * torch.rand(()) if self.fault == "rand" else 0
        reward = -(action == state % 2).float() + noise
        return state + 1, reward / (state - 2) if self.fault == "undefined" else reward, state == 4

    def observe(self, state):
        mask = torch.arange(2) != state % 2
        return {"action_mask": mask & (state != 2) if self.fault == "stuck" else mask, "time": state}


gym.register("TwinsSlip-v0", Slip)


@pytest.mark.parametrize("feedback", [False, True])
def test_a_mask_in_the_observation_holds_inside_the_step(feedback):
    run = runs.start(f"algo=q_lambda env=TwinsSlip-v0 tensor_env=true feedback={feedback}")
    run.advance(30)
    assert [episode.total_reward for _, episode in run.envs.episodes] == [0] * 6


@pytest.mark.parametrize("mode", ["eager", "false"])
@pytest.mark.parametrize("fault", ["undefined", "stuck"])
def test_a_bad_value_is_blamed_on_the_environment(fault, mode):
    run = runs.start(
        f"algo=q_lambda env=TwinsSlip-v0 env_kwargs.fault={fault} tensor_env=true compile={mode}"
    )
    with pytest.raises(UsageError, match="env: it gave"):
        run.advance(30)


@pytest.mark.parametrize("fault", ["branch", "rand"])
def test_a_step_that_cannot_be_mapped_is_left_to_gymnasium(fault, caplog):
    options = f"algo=q_lambda env=TwinsSlip-v0 env_kwargs.fault={fault} steps=1e5"
    assert runs.build(options).learner.state.envs is None
    assert "stepped through Gymnasium" in caplog.text
    with pytest.raises(UsageError, match=r"write torch\.where"):
        runs.build(f"{options} tensor_env=true")
