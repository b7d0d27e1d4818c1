"""What an agent is: options, a first state, and a step from one state to the next."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple

import torch
from torch import Tensor, nn

from torchtrace._checks import Scalar
from torchtrace._nest import Nest, leaves, map_leaves
from torchtrace.draws import Random
from torchtrace.errors import UsageError
from torchtrace.nets.choice import Net
from torchtrace.nets.memory import Recall, replaced
from torchtrace.nets.network import Network, Weights
from torchtrace.nets.precision import use_bfloat16
from torchtrace.options import Fraction, Options, Schedule, without_effect
from torchtrace.policies import Greedy, masked
from torchtrace.returns.recursion import Rewards
from torchtrace.runtime import Metrics
from torchtrace.spaces import Task, TimeStep


class Normalize(Options):
    observations: bool = True
    rewards: bool = True


class AgentOptions(Options):
    """The options of every agent. A step gets them as ``numbers``, with each float made a tensor."""

    gamma: Fraction = 0.99
    net: Net = Net()
    normalize: Normalize = Normalize()
    precision: Literal["float32", "bfloat16"] = "float32"

    if TYPE_CHECKING:
        # Of the run:
        algo: str
        num_envs: int
        # Only in ``numbers``:
        current: dict[str, Tensor]
        """The value of each schedule."""
        random: Random
        preprocess: Callable[[Nest], Nest]
        """From a batch of raw observations to a network's input."""
        reward_unit: Tensor | float
        """What rewards are divided by."""
        requirements: dict[str, Tensor]

    def scaled(self, reward: Tensor) -> Tensor:
        """In a step: raw rewards as ``now.reward`` has them."""
        return reward / self.reward_unit if self.scales_rewards else reward

    def require(self, condition: Tensor, message: str) -> None:
        """In a step: have the run stop with this message, unless the condition holds for every entry."""
        self.requirements[message] = condition

    def schedules(self) -> dict[str, Schedule]:
        """The numbers that change over a run, by name. Each is logged as ``charts/NAME``.

        One named "gamma" becomes ``numbers.gamma``.
        """
        return {}

    def unused(self, task: Task | None) -> dict[str, str]:
        is_discrete = task and all(field.categorical for field in leaves(task.observation))
        return (
            super().unused(task)
            | without_effect(self.net.kind == "tiles", "net=tiles", "normalize.observations")
            | without_effect(is_discrete, "discrete observations", "normalize.observations")
        )

    def check(self) -> None:
        """Refuse options that are each valid, but wrong together."""

    @property
    def work_in_a_step(self) -> int:
        """In ordinary steps, for deciding whether a run is worth compiling."""
        return 1

    @property
    def learns_from_sequences(self) -> bool:
        """Whether a network with memory gets its gradient by backpropagation through time."""
        return False

    @property
    def standardises(self) -> bool:
        return self.normalize.observations and self.net.kind != "tiles"

    @property
    def scales_rewards(self) -> bool:
        return self.normalize.rewards


class Now(NamedTuple):
    """The latest time step as an agent sees it. Each tensor has a row for each environment."""

    obs: Nest
    """Ready for a network. If any network has memory, it is a ``Recall``."""
    mask: Tensor | None
    reward: Tensor
    """For the last action, divided by ``numbers.reward_unit``."""
    terminated: Tensor
    truncated: Tensor
    first: Tensor
    """The observation starts an episode. No action led to it, so there is nothing to learn from."""
    raw: TimeStep

    @property
    def ended(self) -> Tensor:
        """The observation is an episode's last, and the action chosen for it is ignored."""
        return self.terminated | self.truncated

    def one_step(self, next_value: Tensor, gamma: Scalar) -> Tensor:
        """The target r + γv′, with nothing bootstrapped after a termination."""
        return Rewards(reward=self.reward, terminated=self.terminated).one_step(next_value, gamma)


class Update(NamedTuple):
    """Work between time steps: ``state, metrics = run(state, numbers)``, for as long as it is due."""

    is_due: Callable[[Any, Any], Tensor]
    run: Callable[[Any, Any], tuple[Any, Metrics]]
    is_eager: Callable[[Any], bool] = lambda state: False
    """An eager update may read values and change shapes. Decide this from the state's structure alone."""


class Agent:
    """An agent keeps nothing that changes on itself. Its state is a ``NamedTuple`` with a field ``weights``.

    ``step`` is compiled, so it changes nothing in place, and neither reads nor branches on a tensor's value.
    """

    Options: ClassVar[type[AgentOptions]] = AgentOptions
    takes_box_actions: ClassVar[bool] = False

    updates: Sequence[Update] = ()
    episode_limit: int | None = None
    """The longest episode that the agent can hold."""
    is_compilable = True

    def __init__(self, options: Any, task: Task, device: torch.device) -> None:
        if not (task.action.categorical or self.takes_box_actions):
            raise UsageError(
                f"algo: {options.algo} needs Discrete actions; for Box actions use algo=actor_critic"
            )
        self.options, self.task, self.device = options, task, device
        self.networks: list[Network] = []

    def init(self) -> Any:
        """The state before the first time step."""
        raise NotImplementedError

    def step(self, state: Any, numbers: Any, now: Now) -> tuple[Any, Tensor, Metrics]:
        """Learn from a time step. Returns the next state, the actions, and values to log."""
        raise NotImplementedError

    def end_episodes(self, state: Any) -> Any:
        """End the open episodes as at a time limit, when an environment could not be saved. Runs eagerly."""
        return state

    def outputs(self, weights: Weights, inputs: Nest) -> Tensor:
        """What evaluation acts on: by default the first network's."""
        return self.networks[0](weights, inputs)

    def values(self, weights: Weights, inputs: Nest) -> Tensor:
        """What ``policy.values`` gives, in the units that the agent learns."""
        return self.outputs(weights, inputs)

    def best_action(self, outputs: Tensor, mask: Tensor | None) -> Tensor:
        return masked(outputs, mask).argmax(-1)

    def probabilities(self, outputs: Tensor, mask: Tensor | None) -> Tensor:
        """The policy that a prediction run follows when it is given this agent's run."""
        return Greedy()(outputs, mask)

    def act(self, weights: Weights, inputs: Nest, obs: Nest, mask: Tensor | None) -> Tensor:
        """Evaluation's actions. ``obs`` is the raw observation."""
        return self.best_action(self.outputs(weights, inputs), mask)

    def gauges(self, state: Any) -> dict[str, float]:
        """Values that are worked out only when they are logged."""
        return {}

    def add_network(self, name: str, module: nn.Module | int) -> Network:
        """A module of your own, or the one that ``net=`` chooses, with that many outputs."""
        if name in (network.name for network in self.networks):
            raise UsageError(f"algo: {type(self).__name__} has two networks named {name!r}")
        if isinstance(module, int):
            module = self.options.net.build(
                self.task, module, for_sequences=self.options.learns_from_sequences
            )
        if self.options.precision == "bfloat16":
            use_bfloat16(module)
        self.networks.append(Network(name, module.to(self.device)))
        return self.networks[-1]

    def initial_weights(self) -> Weights:
        return {key: tensor for network in self.networks for key, tensor in network.init().items()}

    def zeros(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """With a row for each environment."""
        return torch.zeros(self.options.num_envs, *shape, dtype=dtype, device=self.device)

    def blank_action(self, rows: int | None = None) -> Tensor:
        """Zeros in the form of the actions, by default for each environment."""
        rows, is_index = rows or self.options.num_envs, self.task.action.categorical
        shape, dtype = ((rows,), torch.int64) if is_index else ((rows, self.task.actions), None)
        return torch.zeros(shape, dtype=dtype, device=self.device)

    def blank_traces(self, network: Network) -> Weights:
        """Zeros in the form of ``network.gradients``."""
        envs, weights = (self.options.num_envs,) if self.options.num_envs > 1 else (), network.init()
        return {key: weights[key].new_zeros((*envs, *weights[key].shape)) for key in network.trainable}

    def blank_raw(self) -> Nest:
        """Zeros in the form of ``now.raw.obs``."""
        return map_leaves(
            lambda f: self.zeros(*f.shape, dtype=torch.tensor(f.low).dtype), self.task.observation
        )

    def blank_input(self) -> Nest:
        """Zeros in the form of ``now.obs``."""
        obs, memory = self._blank_obs(self.options.num_envs), self.blank_memory(self.options.num_envs)
        return obs if memory is None else Recall(obs, memory)

    @torch.no_grad()
    def blank_memory(self, rows: int) -> dict[str, Nest] | None:
        """That of each network that has one, at an episode's start. None if no network has."""
        memory = {
            network.name: network.advance(network.init(), self._blank_obs(rows), None)[1]
            for network in self.networks
            if network.has_memory
        }
        return map_leaves(lambda leaf: leaf.new_zeros(leaf.shape), memory) or None

    def recalled(
        self, weights: Weights, obs: Nest, memory: dict[str, Nest] | None, first: Tensor
    ) -> tuple[Nest, dict[str, Nest] | None]:
        """The networks' inputs for observations that are ready for them, and the memory afterwards."""
        if memory is None:
            return obs, None
        memory = replaced(memory, first)
        return Recall(obs, memory), {
            network.name: network.advance(weights, obs, memory[network.name])[1]
            for network in self.networks
            if network.has_memory
        }

    def _blank_obs(self, rows: int) -> Nest:
        return map_leaves(
            lambda f: torch.zeros(
                rows, *f.shape, dtype=torch.int64 if f.categorical else None, device=self.device
            ),
            self.task.observation,
        )
