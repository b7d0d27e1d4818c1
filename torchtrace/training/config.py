"""The typed config. Its defaults live in ``conf/``, and ``docs/configuration.md`` explains each key."""

import difflib
import math
from functools import reduce
from operator import getitem
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from torchtrace.errors import UsageError


def _not_a_flag(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("Input should be a number")
    return value


def _unlimited(value: Any) -> Any:
    return None if value == math.inf or str(value).lower() in ("inf", "infinity") else value


Real = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_not_a_flag)]
Fraction = Annotated[Real, Field(ge=0, le=1)]
Positive = Annotated[Real, Field(gt=0)]
Whole = Annotated[int, Field(ge=0), BeforeValidator(_not_a_flag)]
Count = Annotated[int, Field(ge=1), BeforeValidator(_not_a_flag)]
Text = Annotated[str, Field(coerce_numbers_to_str=True)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Epsilon(Section):
    start: Fraction
    end: Fraction
    fraction: Fraction


class Normalize(Section):
    observations: bool
    rewards: bool


class Evaluation(Section):
    episodes: Count
    times: Count
    max_steps: Count


class Optimizer(Section):
    """Keys other than ``name`` go to the optimizer's constructor."""

    model_config = ConfigDict(extra="allow")
    name: str


class Net(Section):
    """With ``_target_``, keys other than these go to that class's constructor."""

    model_config = ConfigDict(extra="allow", serialize_by_alias=True)
    kind: Literal["auto", "mlp", "conv", "linear", "tiles"]
    target: str | None = Field(alias="_target_")
    hidden: Annotated[list[Count] | None, BeforeValidator(lambda v: [v] if isinstance(v, int) else v)]
    layer_norm: bool
    sparsity: Annotated[Real, Field(ge=0, lt=1)]
    tilings: Count
    tiles: Count
    low: list[Real] | None
    high: list[Real] | None

    @property
    def widths(self) -> list[int]:
        return [64, 64] if self.hidden is None else self.hidden


class Config(Section):
    algo: str
    agent: Literal["replay", "streaming", "actor_critic", "prediction"]
    method: str
    preset: str | None
    env: str
    env_kwargs: dict[str, Any]
    wrappers: list[dict[str, Any] | str]
    steps: Count
    seed: Annotated[Whole, Field(lt=2**63)]
    num_envs: Count
    vectorization: Literal["sync", "async"]
    device: str
    threads: Count
    compile: Literal["auto", "eager", True, False]

    gamma: Fraction
    n: Annotated[Count | None, BeforeValidator(_unlimited)]
    lam: Fraction
    sigma: Fraction
    sigma_final: Fraction | None
    form: Literal["control_variate", "sampled", "offline", "truncated", "online"]
    rho_max: Annotated[Positive | None, BeforeValidator(_unlimited)]
    trace: Literal["accumulating", "dutch", "replacing"]
    importance_sampling: bool
    online: bool
    max_episode_length: Count

    epsilon: Epsilon
    target_policy: Literal["behaviour", "greedy", "epsilon_greedy", "softmax"]
    target_epsilon: Fraction
    temperature: Positive
    behaviour_probs: list[Fraction] | None
    target_probs: list[Fraction] | None

    optimizer: Optimizer
    lr: Positive
    actor_lr: Positive | None
    entropy: Annotated[Real, Field(ge=0)]
    lr_final: Fraction
    max_grad_norm: Annotated[Positive | None, BeforeValidator(_unlimited)]
    net: Net
    normalize: Normalize

    batch_size: Count
    update_every: Count
    buffer_size: Count
    learning_starts: Whole
    target_every: Count
    target_tau: Annotated[Real, Field(gt=0, le=1)]
    double_q: bool
    prioritized: bool
    priority_exponent: Fraction
    weight_exponent: Fraction
    buffer_device: str

    out: Text | None
    log_every: Count
    checkpoint_every: Count
    evaluation: Evaluation

    def flat(self) -> dict[str, Any]:
        """Every value under its dotted key."""
        return flatten(self.model_dump())

    def changed(self, **changes: Any) -> "Config":
        """A checked copy with new values, by dotted key."""
        values = self.model_dump()
        for key, value in changes.items():
            *sections, last = key.split(".")
            reduce(getitem, sections, values)[last] = value
        return parse(values)


def flatten(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in values.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat


def parse(values: dict[str, Any]) -> Config:
    """Check plain values, naming the first key that is wrong."""
    try:
        return Config.model_validate(values)
    except ValidationError as error:
        problem = min(error.errors(), key=lambda found: found["type"] != "extra_forbidden")
    key = ".".join(map(str, problem["loc"])) or "the config"
    if problem["type"] == "extra_forbidden":
        raise unknown_key(key, [known for known in flatten(values) if known != key])
    if problem["type"] == "missing":
        raise UsageError(f"{key}: is missing from the config")
    if problem["type"] == "model_type" and key in Config.model_fields:
        section: Any = Config.model_fields[key].annotation
        raise UsageError(f"{key}: set its parts, as in {key}.{next(iter(section.model_fields))}=")
    cause = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
    raise UsageError(f"{key}: {cause}, got {problem['input']!r}")


def unknown_key(key: str, known: list[str]) -> UsageError:
    close = difflib.get_close_matches(key, known, n=1)
    return UsageError(f"{key}: there is no such option" + (f"; did you mean {close[0]}?" if close else ""))
