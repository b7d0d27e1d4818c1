"""An agent at work. Around its step go the clock, the schedules, the normalisers and the random numbers."""

import logging
import math
from collections import deque
from collections.abc import Callable
from functools import partial
from itertools import repeat, starmap
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray
from torch import Tensor

from torchtrace._nest import leaves, map_leaves
from torchtrace._randomness import seeds
from torchtrace._saving import from_plain, to_plain
from torchtrace.agents import Agent, Now, Update
from torchtrace.agents.parts.centering import RewardRate
from torchtrace.draws import Random
from torchtrace.envs.tensor_group import EnvState, EpisodeLog, TensorGroup
from torchtrace.errors import UsageError
from torchtrace.nets.normalization import ObservationMoments, Preprocessor, RewardScale
from torchtrace.options import Schedule
from torchtrace.runtime import Machine, Metrics, Shelf
from torchtrace.spaces import TimeStep
from torchtrace.training.config import Config
from torchtrace.training.loading import Learned

log = logging.getLogger(__name__)

# With more, a trace's update is quicker in one pass that stores nothing on the way.
_WEIGHTS_THAT_FIT_IN_CACHE = 1 << 16
_EPISODES_LOGGED = 256
_FAULT = "fault: "
_TERMINATES = (
    "centering: an episode has terminated, and there a shift of the rewards would change the best policy. "
    "It is for tasks that never end, or only at a time limit"
)


class State(NamedTuple):
    """All that a run has learned, and all that it needs to go on."""

    agent: Any
    moments: ObservationMoments
    reward_scale: RewardScale | None
    random: Tensor
    steps: Tensor
    progress: Tensor
    """The largest share of the run that has been done. Extending a run does not set it back."""
    action: Tensor
    due: Tensor
    """The number of the update to make next, from 1; 0 for none."""
    memory: dict[str, Any] | None
    reward_rate: RewardRate | None
    envs: EnvState | None
    episodes: EpisodeLog | None


class Learner:
    """``step`` learns from a time step, and leaves the next actions in ``actions``.

    Args:
        envs: the arrays in which Gymnasium's environments leave each time step, or tensor environments.
    """

    def __init__(
        self, agent: Agent, config: Config, envs: TimeStep | TensorGroup, start: Learned | None, shelf: Shelf
    ) -> None:
        self.agent, self.config, device = agent, config, agent.device
        self.preprocess = Preprocessor(agent.task.observation).to(device)
        given: list[Tensor] = []
        self._numbers = config.with_numbers(partial(_as_input, given, device))
        self._twins = twins = envs if isinstance(envs, TensorGroup) else None
        # On the CPU these are the environments' own arrays, so nothing is copied.
        self._on_host = map_leaves(torch.from_numpy, None if twins else envs)
        self._timestep = map_leaves(lambda t: t.to(device), self._on_host)
        if start:
            for network in agent.networks:
                network.load(start.weights)
        inner = twins.init(seeds(config.seed, 2, config.num_envs)) if twins else None
        state = State(
            agent=agent.init(),
            moments=self.preprocess.init(device, normalize=config.standardises),
            reward_scale=RewardScale.empty(config.num_envs, device) if config.scales_rewards else None,
            random=torch.tensor(seeds(config.seed, 3)[0], device=device),
            steps=torch.tensor(0, device=device),
            progress=torch.zeros((), device=device),
            action=agent.blank_action(),
            due=torch.tensor(0, device=device),
            memory=agent.blank_memory(config.num_envs),
            reward_rate=RewardRate(*torch.zeros(2, device=device)) if config.centers else None,
            envs=inner,
            episodes=self._empty_log(inner),
        )
        if not isinstance(getattr(state.agent, "weights", None), dict):
            raise TypeError(f"{type(agent).__name__}.init must return a NamedTuple with a dict named weights")
        if start:
            weights = {key: start.weights.get(key, held) for key, held in state.agent.weights.items()}
            scale = start.reward_moments and RewardScale(start.reward_moments, agent.zeros())
            state = state._replace(
                agent=state.agent._replace(weights=weights), moments=start.moments, reward_scale=scale
            )
        if config.mode in (True, "auto") and not agent.is_compilable:
            log.warning("The updates run eagerly, because their windows vary in length or are very long.")
        is_large = sum(map(torch.numel, state.agent.weights.values())) > _WEIGHTS_THAT_FIT_IN_CACHE
        self.machine = Machine(
            state,
            [self._step, *(partial(self._update, update) for update in agent.updates)],
            (agent, getattr(config, "target_method", None), self.preprocess, twins),
            config.mode,
            eager=[self._sets_up, *(lambda s, u=update: u.is_eager(s.agent) for update in agent.updates)],
            recompute=is_large and config.num_envs == 1 and not agent.updates,
            given=[*given, *leaves(self._timestep)],
            shelf=shelf,
        )
        self._look_at_state()

    @property
    def state(self) -> State:
        return self.machine.state

    def step(self) -> None:
        calls = self.machine.calls
        if self._is_on_host:
            calls[0]()
        else:
            map_leaves(Tensor.copy_, self._timestep, self._on_host)
            calls[0]()
            self.actions[:] = self.state.action.cpu().numpy()
        while due := self._due():
            calls[due]()

    def repeat(self, times: int) -> None:
        """Make so many steps in tensor environments."""
        calls, is_due = self.machine.calls, self._due
        if not self.agent.updates and self.machine.is_built(0):
            deque(starmap(calls[0], repeat((), times)), maxlen=0)  # a loop that costs no Python
            return
        for _ in range(times):
            calls[0]()
            while due := is_due():
                calls[due]()

    def metrics(self) -> dict[str, float]:
        """Averages since the last call, and current values, by TensorBoard tag."""
        state, schedules = self.state, self.config.schedules()
        shares = {True: int(state.steps) / self.config.steps, False: float(state.progress)}
        current = {
            f"charts/{name}": float(_value(s, torch.tensor(shares[s.rewinds])))
            for name, s in schedules.items()
        }
        if state.reward_rate:
            current["charts/reward_rate_estimate"] = float(state.reward_rate.mean)
        return self.machine.drain_metrics() | current | self.agent.gauges(state.agent)

    def check_requirements(self) -> None:
        for names, totals in self.machine.totals.items():
            for index, name in enumerate(names):
                if name.startswith(_FAULT) and totals[1, index]:
                    raise UsageError(name.removeprefix(_FAULT))

    def is_finite(self) -> bool:
        buffers = {key for network in self.agent.networks for key in network.buffers}
        weights = [tensor for key, tensor in self.state.agent.weights.items() if key not in buffers]
        # A sum is much quicker, but may overflow.
        return math.isfinite(sum(float(w.sum()) for w in weights)) or all(w.isfinite().all() for w in weights)

    def state_dict(self) -> dict[str, Any]:
        return {
            "state": to_plain(self.state._replace(episodes=None)),
            "metrics": {names: totals.cpu() for names, totals in self.machine.totals.items()},
            "extra": {k: v for network in self.agent.networks for k, v in network.extra_state().items()},
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        # The log of episodes is not saved, since it has been read by then.
        state = from_plain(self.state._replace(episodes=None), saved["state"], self.agent.device)
        self.machine.load(state._replace(episodes=self._empty_log(state.envs)))
        self._look_at_state()
        self.machine.totals = {
            k: totals.to(self.agent.device, copy=True) for k, totals in saved["metrics"].items()
        }
        for network in self.agent.networks:
            network.load_extra_state(saved["extra"])

    def finish_updates(self, *, end_episodes: bool) -> None:
        """Make the updates that a loaded state is due."""
        agent_state = self.agent.end_episodes(self.state.agent) if end_episodes else self.state.agent
        self.machine.apply(lambda state: (self._next(state, agent_state, self._inputs(state)), {}))
        self.actions[:] = self.state.action.numpy(force=True)
        while due := self._due():
            self.machine.calls[due]()

    def _empty_log(self, envs: EnvState | None) -> EpisodeLog | None:
        size = _EPISODES_LOGGED + 8 * self.config.num_envs
        return envs and EpisodeLog.empty(size, self._infos(envs), self.agent.device)

    def _infos(self, envs: EnvState) -> dict[str, Tensor]:
        return self._twins.infos(envs, self.config.log_info) if self._twins else {}

    def _sets_up(self, state: State) -> bool:
        """A ``Descent`` in the step makes its state in the first one, which a program could not."""
        return not self.agent.updates and _has_an_empty_dict(state.agent) and not state.steps.any()

    def _look_at_state(self) -> None:
        action, self._is_on_host = self.state.action, self.state.action.is_cpu
        self.actions: NDArray[Any] = (
            action if self._is_on_host else torch.zeros_like(action, device="cpu")
        ).numpy()
        self._due: Callable[[], Any] = (self.state.due.numpy() if self._is_on_host else self.state.due).item
        if not self.agent.updates:
            self._due = bool

    def _step(self, state: State) -> tuple[State, Metrics]:
        raw, envs, options = self._timestep, state.envs, self._numbers
        if self._twins and envs:
            envs, raw = self._twins.step(envs, state.action)
        steps, scale = state.steps + (~raw.first).sum(), state.reward_scale
        if scale and state.reward_rate:
            scale = scale.centered(raw.reward, raw.first)
        elif scale:
            scale = scale.updated(raw.reward, raw.first, options.gamma)
        state = state._replace(
            envs=envs,
            episodes=envs and state.episodes and state.episodes.noted(envs, self._infos(envs), steps),
            steps=steps,
            progress=torch.maximum(state.progress, steps / options.steps),
            moments=self.preprocess.updated(state.moments, raw.obs),
            reward_scale=scale,
        )
        numbers = self._inputs(state)
        if state.reward_rate:
            numbers.require(~raw.terminated, _TERMINATES)
        obs, memory = self.agent.recalled(
            state.agent.weights, numbers.preprocess(raw.obs), state.memory, raw.first
        )
        now = Now(obs, raw.mask, numbers.scaled(raw.reward), raw.terminated, raw.truncated, raw.first, raw)
        result = self.agent.step(state.agent, numbers, now)
        _check_step(self.agent, result, state.action)
        agent_state, action, metrics = result
        if self.agent.task.is_continuing or state.reward_rate:
            metrics = metrics | {"charts/reward_rate": (raw.reward, ~raw.first)}
        state = state._replace(action=action, memory=memory)
        return self._next(state, agent_state, numbers), _with_faults(metrics, numbers)

    def _update(self, update: Update, state: State) -> tuple[State, Metrics]:
        numbers = self._inputs(state)
        agent_state, metrics = update.run(state.agent, numbers)
        return self._next(state, agent_state, numbers), _with_faults(metrics, numbers)

    def _inputs(self, state: State) -> Config:
        """The ``numbers`` that the agent gets."""
        options = self._numbers
        shares = {True: state.steps / options.steps, False: state.progress}
        current = {name: _value(s, shares[s.rewinds]) for name, s in options.schedules().items()}
        return options.model_copy(
            update={
                "current": current,
                "gamma": current.get("gamma", options.gamma),
                "random": Random(state.random),
                "preprocess": partial(self.preprocess, state.moments),
                "reward_unit": state.reward_scale.unit if state.reward_scale else 1.0,
                "reward_rates": [state.reward_rate],
                "requirements": {},
            }
        )

    def _next(self, state: State, agent_state: Any, numbers: Config) -> State:
        due: Any = 0 if self.agent.updates else state.due
        for number, update in reversed(list(enumerate(self.agent.updates, 1))):
            due = torch.where(update.is_due(agent_state, numbers), number, due)
        return state._replace(
            agent=agent_state,
            random=numbers.random.position,
            due=due,
            reward_rate=vars(numbers)["reward_rates"][-1],
        )


def _check_step(agent: Agent, result: Any, usual: Tensor) -> None:
    """A user's agent should get an error that names the rule that it breaks."""
    if not (isinstance(result, tuple) and [isinstance(v, Tensor) for v in result] == [False, True, False]):
        raise TypeError(f"{type(agent).__name__}.step must return its state, a tensor of actions, and a dict")
    action = result[1]
    if action.shape != usual.shape or action.is_floating_point() != usual.is_floating_point():
        raise ValueError(
            f"step must give {usual.dtype} actions of shape {list(usual.shape)}, "
            f"not {action.dtype} of {list(action.shape)}"
        )


def _has_an_empty_dict(state: Any) -> bool:
    if isinstance(state, tuple):
        return any(map(_has_an_empty_dict, state))
    return isinstance(state, dict) and not state


def _with_faults(metrics: Metrics, numbers: Config) -> Metrics:
    """A step cannot raise, so each broken requirement is counted as a metric is."""
    broken = {_FAULT + message: ~condition.all() for message, condition in numbers.requirements.items()}
    return metrics | {name: (flag, flag) for name, flag in broken.items()}


def _as_input(given: list[Tensor], device: torch.device, key: str, value: Any) -> Tensor:
    given.append(torch.tensor(value, device=device))
    return given[-1]


def _value(schedule: Schedule, progress: Tensor) -> Tensor:
    start, end, fraction, _ = schedule
    if start is end:
        return torch.as_tensor(start)
    return torch.as_tensor(start).lerp(torch.as_tensor(end), (progress / (fraction + 1e-30)).clamp(max=1))
