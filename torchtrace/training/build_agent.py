"""Builds the agent that a config describes.

Each number that reaches a step function is made a tensor, so that a sweep over it compiles once.
"""

import inspect
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchtrace import optim, returns
from torchtrace.agents import Agent, Control, Regression, Replay, ReplayAgent, Schedule, Setup, StreamingAgent
from torchtrace.compile import CompileMode
from torchtrace.envs import EnvFactory
from torchtrace.errors import UsageError
from torchtrace.normalization import RewardScale
from torchtrace.policies import EpsilonGreedy
from torchtrace.replay import NStepReplayBuffer
from torchtrace.spaces import Task
from torchtrace.training.build_model import build_model, find_device
from torchtrace.training.config import Config

# Compiling takes about as long as this many eager steps.
_STEPS_WORTH_COMPILING = 20_000

_TRACE_OPTIMIZERS: dict[str, type[optim.TraceOptimizer]] = {
    "normalized": optim.NormalizedTDLambda,
    "td_lambda": optim.TDLambda,
}


def build_agent(config: Config, task: Task, make_env: EnvFactory) -> Agent:
    return _Builder(config, task, make_env).agent()


def compile_mode(config: Config) -> CompileMode:
    """Decided by the config alone, never by the cache, since the two modes round differently."""
    if config.compile == "auto" and config.steps < _STEPS_WORTH_COMPILING:
        return False
    return config.compile


class _Builder:
    def __init__(self, config: Config, task: Task, make_env: EnvFactory) -> None:
        if not task.action.categorical:
            raise UsageError(
                f"algo: {config.algo} needs Discrete actions; for Box actions use algo=actor_critic"
            )
        self.config, self.device = config, find_device(config.device)
        weights_seed, agent_seed, self.buffer_seed = (
            np.random.SeedSequence(config.seed).generate_state(3).tolist()
        )
        torch.manual_seed(weights_seed)
        self.gamma, self.lam = self.tensor(config.gamma), self.tensor(config.lam)
        scale = RewardScale(config.num_envs, self.gamma).to(self.device) if config.normalize.rewards else None
        model = build_model(config, task, make_env).to(self.device)
        self.setup = Setup(task, model, config.num_envs, scale, {}, agent_seed, compile_mode(config))

    def agent(self) -> Agent:
        config, setup = self.config, self.setup
        if config.agent == "streaming":
            return StreamingAgent(setup, self.control(), self.trace_optimizer(setup.model))
        regression = Regression(self.gamma, self.lam, config.double_q, self.tensor(config.max_grad_norm))
        replay = Replay(
            config.batch_size,
            config.update_every,
            config.learning_starts,
            config.target_every,
            config.target_tau,
        )
        return ReplayAgent(setup, self.control(), self.torch_optimizer(), self.buffer(), regression, replay)

    def tensor(self, number: Any) -> Any:
        return torch.tensor(number, device=self.device) if isinstance(number, float) else number

    def schedule(self, name: str, start: float, end: float, fraction: float = 1.0) -> Tensor:
        self.setup.schedules[name] = Schedule(start, end, round(fraction * self.config.steps), self.device)
        return self.setup.schedules[name].value

    def learning_rate(self) -> Tensor:
        return self.schedule("learning_rate", self.config.lr, self.config.lr * self.config.lr_final)

    def control(self) -> Control:
        config, epsilon = self.config, self.config.epsilon
        method = getattr(returns, config.method, None)
        if not isinstance(method, returns.Method):
            raise UsageError(f"method: torchtrace.returns has no action-value method {config.method!r}")
        behaviour = EpsilonGreedy(self.schedule("epsilon", epsilon.start, epsilon.end, epsilon.fraction))
        options = {}
        if method is returns.q_sigma:
            options = {
                "sigma": self.tensor(config.sigma),
                "form": config.form,
                "rho_max": self.tensor(config.rho_max),
            }
        return Control(method, behaviour, behaviour, options)

    def buffer(self) -> NStepReplayBuffer:
        config = self.config
        return NStepReplayBuffer(
            config.buffer_size,
            config.n,
            config.gamma,
            self.buffer_seed,
            num_envs=config.num_envs if config.num_envs > 1 else None,
            autoreset_mode="disabled",
        )

    def trace_optimizer(self, module: nn.Module) -> optim.TraceOptimizer:
        config = self.config
        cls = _TRACE_OPTIMIZERS.get(config.optimizer.name)
        if cls is None:
            raise UsageError(f"optimizer: algo={config.algo} needs one of {', '.join(_TRACE_OPTIMIZERS)}")
        if config.trace not in cls.trace_kinds:
            raise UsageError(f"trace: optimizer={config.optimizer.name} takes {' or '.join(cls.trace_kinds)}")
        options = {name: self.tensor(value) for name, value in (config.optimizer.model_extra or {}).items()}
        return self._construct(cls, module, gamma=self.gamma, lam=self.lam, trace=config.trace, **options)

    def torch_optimizer(self) -> torch.optim.Optimizer:
        config = self.config
        names = {name.lower(): name for name in torch.optim.__all__ if name[0].isupper()}
        if config.optimizer.name.lower() not in names:
            raise UsageError(
                f"optimizer: algo={config.algo} needs a torch optimizer, such as adam or rmsprop"
            )
        cls = getattr(torch.optim, names[config.optimizer.name.lower()])
        # The foreach kernels refuse a step size that is a tensor.
        options = {"foreach": False} if "foreach" in inspect.signature(cls).parameters else {}
        return self._construct(cls, self.setup.model, **{**options, **(config.optimizer.model_extra or {})})

    def _construct(self, cls: Any, module: nn.Module, **options: Any) -> Any:
        try:
            return cls(module.parameters(), lr=self.learning_rate(), **options)
        except (TypeError, ValueError) as error:
            raise UsageError(f"optimizer: {error}") from error
