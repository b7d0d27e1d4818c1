"""Makes the previous action and reward part of the observation."""

from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from torchtrace._nest import Nest
from torchtrace.draws import Random
from torchtrace.envs.intake import as_number
from torchtrace.envs.tensor import TensorEnv
from torchtrace.policies import find_mask


class Feedback(gym.Wrapper[Any, Any, Any, Any]):
    """At an episode's start both are 0, and a discrete action is the class after the last."""

    def __init__(self, env: gym.Env[Any, Any]) -> None:
        super().__init__(env)
        actions: Any = env.action_space
        if isinstance(actions, spaces.Discrete):
            self.no_action: Any = int(actions.start) + int(actions.n)
            actions = spaces.Discrete(int(actions.n) + 1, start=int(actions.start))
        else:
            self.no_action = np.zeros(actions.shape, actions.dtype)
        reward = spaces.Box(-np.inf, np.inf, (1,))
        self.observation_space = spaces.Dict(action=actions, observation=env.observation_space, reward=reward)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        return self._joined(*self.env.reset(seed=seed, options=options), self.no_action, 0.0)

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        obs, info = self._joined(obs, info, action, as_number("the reward", reward))
        return obs, reward, terminated, truncated, info

    def _joined(self, obs: Any, info: Any, action: Any, reward: float) -> tuple[Any, dict[str, Any]]:
        mask = find_mask(obs, None)
        info = info if mask is None else info | {"action_mask": mask}
        return {"action": action, "observation": obs, "reward": np.array([reward], np.float32)}, info


class FeedbackTwin(TensorEnv):
    def __init__(self, inner: TensorEnv, wrapper: Feedback) -> None:
        self.inner, self.no_action = inner, torch.as_tensor(wrapper.no_action)

    def to(self, device: torch.device) -> "FeedbackTwin":
        moved = super().to(device)
        moved.inner = self.inner.to(device)
        return moved

    def initial_state(self, random: Random) -> Nest:
        return self.inner.initial_state(random), self.no_action, torch.zeros(1)

    def transition(self, state: Any, action: Tensor, random: Random) -> tuple[Nest, Any, Any]:
        inner, reward, terminated = self.inner.transition(state[0], action, random)
        return (inner, action, (torch.zeros_like(state[2]) + reward).to(state[2].dtype)), reward, terminated

    def observe(self, state: Any) -> Nest:
        return {"action": state[1], "observation": self.inner.observe(state[0]), "reward": state[2]}

    def info(self, state: Any) -> dict[str, Tensor]:
        return self.inner.info(state[0])

    def allowed_actions(self, state: Any) -> Tensor | None:
        return self.inner.allowed_actions(state[0])
