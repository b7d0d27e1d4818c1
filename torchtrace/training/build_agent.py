"""Builds the agent that a config describes.

Each number that reaches a step function is made a tensor, so that a sweep over it compiles once.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchtrace import returns
from torchtrace.agents import (
    ActorCriticAgent,
    Agent,
    Control,
    ForwardPrediction,
    ForwardView,
    Regression,
    Replay,
    ReplayAgent,
    Schedule,
    Setup,
    StreamingAgent,
    TracePrediction,
)
from torchtrace.compile import StepMode
from torchtrace.envs import EnvFactory
from torchtrace.errors import UsageError
from torchtrace.normalization import RewardScale
from torchtrace.optim import TraceOptimizer
from torchtrace.policies import EpsilonGreedy, Greedy, Policy, Softmax
from torchtrace.replay import NStepReplayBuffer
from torchtrace.spaces import Task
from torchtrace.training.build_model import build_model, build_network, find_device, fixed_policies
from torchtrace.training.build_optimizer import torch_optimizer, trace_optimizer
from torchtrace.training.config import Config
from torchtrace.training.consistency import check_consistency
from torchtrace.training.relevance import ignored_options, redoes_updates, uses_traces

# From these many steps on, a tape and then machine code win back the time that they take to make.
_STEPS_WORTH_TAPING = 1000
_STEPS_WORTH_COMPILING = 20_000
# What the published rules do differently for an actor.
_ACTOR_OPTIONS: dict[str, dict[str, Any]] = {"obgd": {"kappa": 3.0}, "intentional": {"actor": True}}


def build_agent(config: Config, task: Task, make_env: EnvFactory) -> Agent:
    return _Builder(config, task, make_env).agent()


def compile_mode(config: Config) -> StepMode:
    """Decided by the config alone, never by the cache, since the modes round differently."""
    work = config.steps * (20 if redoes_updates(config) else 1)
    if config.compile is True or (config.compile == "auto" and work >= _STEPS_WORTH_COMPILING):
        return config.compile
    # A user's own network may count on its Python running at every step.
    is_ours = config.net.target is None
    return "tape" if is_ours and config.compile != "eager" and work >= _STEPS_WORTH_TAPING else False


class _Builder:
    def __init__(self, config: Config, task: Task, make_env: EnvFactory) -> None:
        if not task.action.categorical and config.agent != "actor_critic":
            raise UsageError(
                f"algo: {config.algo} needs Discrete actions; for Box actions use algo=actor_critic"
            )
        check_consistency(config)
        self.config, self.device, self.ignored = (
            config,
            find_device("device", config.device),
            ignored_options(config),
        )
        self.make_env = make_env
        weights_seed, agent_seed, self.buffer_seed = (
            np.random.SeedSequence(config.seed).generate_state(3).tolist()
        )
        torch.manual_seed(weights_seed)
        self.gamma, self.lam = self.tensor(config.gamma), self.tensor(config.lam)
        scale = None
        if config.normalize.rewards and "normalize.rewards" not in self.ignored:
            scale = RewardScale(config.num_envs, self.gamma).to(self.device)
        model = build_model(config, task, make_env).to(self.device)
        self.setup = Setup(task, model, config.num_envs, scale, {}, agent_seed, compile_mode(config))

    def agent(self) -> Agent:
        if self.config.agent == "replay":
            return self.replay_agent()
        if self.config.agent == "prediction":
            return self.prediction_agent()
        if self.config.agent == "actor_critic":
            return self.actor_critic_agent()
        return StreamingAgent(self.setup, self.control(), self.trace_optimizer(self.setup.model))

    def replay_agent(self) -> Agent:
        config = self.config
        weighted = config.importance_sampling and "importance_sampling" not in self.ignored
        double_q = config.double_q and not config.online
        regression = Regression(self.gamma, self.lam, double_q, self.tensor(config.max_grad_norm), weighted)
        weight_exponent = (
            1.0
            if "weight_exponent" in self.ignored
            else self.schedule("weight_exponent", config.weight_exponent, 1.0)
        )
        periods = (config.update_every, config.learning_starts, config.target_every)
        replay = Replay(config.batch_size, *periods, config.target_tau, weight_exponent)
        parts = (
            self.control(),
            torch_optimizer(config, self.setup.model, self.learning_rate()),
            self.buffer(),
            regression,
        )
        return ReplayAgent(self.setup, *parts, None if config.online else replay, config.max_episode_length)

    def prediction_agent(self) -> Agent:
        config, setup = self.config, self.setup
        parts = (*fixed_policies(config, setup.task, self.device), self.trace_optimizer(setup.model))
        if uses_traces(config):
            return TracePrediction(setup, *parts)
        n, lam = None if "n" in self.ignored else config.n, None if "lam" in self.ignored else config.lam
        redo = redoes_updates(config)
        return ForwardPrediction(
            setup, *parts, ForwardView(config.gamma, n, lam, redo, config.max_episode_length)
        )

    def actor_critic_agent(self) -> Agent:
        config, setup = self.config, self.setup
        critic = build_network(config.net, setup.task, 1, self.make_env).to(self.device)
        actor_lr = config.actor_lr or config.lr
        lr = self.schedule("actor_learning_rate", actor_lr, actor_lr * config.lr_final)
        # A Dutch trace corrects for a changing prediction, and an actor makes none.
        options = {"trace": "accumulating", **_ACTOR_OPTIONS.get(config.optimizer.name, {})}
        optimizers = (self.trace_optimizer(setup.model, lr, **options), self.trace_optimizer(critic))
        return ActorCriticAgent(setup, critic, *optimizers, self.tensor(config.entropy))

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
            final = config.sigma if config.sigma_final is None else config.sigma_final
            sigma = self.schedule("sigma", config.sigma, final)
            options = {"sigma": sigma, "form": config.form, "rho_max": self.tensor(config.rho_max)}
        targets: dict[str, Policy] = {
            "behaviour": behaviour,
            "greedy": Greedy(),
            "epsilon_greedy": EpsilonGreedy(self.tensor(config.target_epsilon)),
            "softmax": Softmax(self.tensor(config.temperature)),
        }
        target = targets["greedy" if "target_policy" in self.ignored else config.target_policy]
        return Control(method, behaviour, target, options)

    def buffer(self) -> NStepReplayBuffer:
        config = self.config
        longest_wait = 2 * config.num_envs * ((config.n or config.max_episode_length) + 1)
        return NStepReplayBuffer(
            longest_wait if config.online else config.buffer_size,
            config.n,
            config.gamma,
            self.buffer_seed,
            num_envs=config.num_envs if config.num_envs > 1 else None,
            autoreset_mode="disabled",
            frame_stack=self.setup.task.frame_stack,
            priority_exponent=None if "priority_exponent" in self.ignored else config.priority_exponent,
            device=find_device("buffer_device", config.buffer_device),
        )

    def trace_optimizer(self, module: nn.Module, lr: Tensor | None = None, **options: Any) -> TraceOptimizer:
        config = self.config
        # The forward views make one update at a time, each with an empty trace.
        streams = config.num_envs if config.num_envs > 1 and uses_traces(config) else None
        options = {
            "trace": config.trace if uses_traces(config) else "accumulating",
            "streams": streams,
            "compile": config.compile != "eager" and "auto",
            **options,
        }
        return trace_optimizer(config, module, self.learning_rate() if lr is None else lr, **options)
