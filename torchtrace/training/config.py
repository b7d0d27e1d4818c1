"""A run's config: its own options and its agent's, checked together."""

import difflib
import functools
from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import Field, PrivateAttr, ValidationError, create_model

from torchtrace import agents, algorithms
from torchtrace.agents import Agent, AgentOptions
from torchtrace.agents.parts.centering import Centering
from torchtrace.errors import UsageError
from torchtrace.options import (
    INCIDENTAL,
    NOT_A_FLAG,
    NUMBER,
    Count,
    Options,
    Whole,
    find_class,
    is_path,
    without_effect,
)
from torchtrace.runtime import Mode
from torchtrace.spaces import Task

# From these many steps on, a tape and then machine code win back the time that they take to make.
_STEPS_WORTH_TAPING = 1000
_STEPS_WORTH_COMPILING = 20_000
_MOST_PROCESSES = 256

_AGENTS: dict[str, type[Agent]] = {
    "replay": agents.ReplayControl,
    "streaming": agents.StreamingControl,
    "actor_critic": agents.ActorCritic,
    "rollout": agents.RolloutControl,
    "qrc": algorithms.QRC,
}
_PREDICTION: dict[str, type[Agent]] = {
    "td_lambda": agents.TracePrediction,
    "n_step_return": agents.NStepTD,
    "lambda_return": agents.LambdaReturn,
    "tdrc_lambda": algorithms.TDRC,
    "emphatic_td": algorithms.EmphaticTD,
}


class Evaluation(Options):
    episodes: Whole = 20
    times: Annotated[Count, INCIDENTAL] = 5
    max_steps: Count | None = None


class Config(AgentOptions):
    """``parse`` gives a subclass that has the agent's options too."""

    algo: str
    agent: str
    preset: str | None = None
    env: str = "CartPole-v1"
    env_kwargs: dict[str, Any] = {}  # noqa: RUF012
    wrappers: list[dict[str, Any] | str] = []  # noqa: RUF012
    feedback: bool = False
    steps: Annotated[Count, NUMBER] = 50_000
    seed: Annotated[int, Field(ge=0, lt=2**63), NOT_A_FLAG] = 0
    init: str | None = None
    num_envs: Annotated[Count, Field(le=4096)] = 1
    vectorization: Annotated[Literal["sync", "async"], INCIDENTAL] = "sync"
    device: Annotated[str, INCIDENTAL] = "cpu"
    threads: Annotated[Count, Field(le=1024), INCIDENTAL] = 1
    compile: Annotated[Literal["auto", "eager", True, False], INCIDENTAL] = "auto"
    tensor_env: Annotated[Literal["auto", True, False], INCIDENTAL] = "auto"
    population: Annotated[Annotated[Count, Field(le=10_000)] | Literal["auto"], INCIDENTAL] = "auto"
    out: Annotated[str | None, INCIDENTAL] = None
    log_every: Annotated[Count, INCIDENTAL] = 1000
    log_info: Annotated[list[str], INCIDENTAL] = []  # noqa: RUF012
    checkpoint_every: Annotated[Count, INCIDENTAL] = 100_000
    evaluation: Evaluation = Evaluation()

    _unused: dict[str, str] = PrivateAttr(default_factory=dict)
    _unused_by_the_task: dict[str, str] = PrivateAttr(default_factory=dict)
    _given: frozenset[str] = PrivateAttr(frozenset())

    def unused(self, task: Task | None) -> dict[str, str]:
        return super().unused(task) | without_effect(self.num_envs == 1, "num_envs=1", "vectorization")

    def check(self) -> None:
        super().check()
        if self.vectorization == "async" and self.num_envs > _MOST_PROCESSES:
            raise UsageError(f"num_envs: with vectorization=async it may be at most {_MOST_PROCESSES}")

    @property
    def centers(self) -> bool:
        return isinstance(self, Centering) and self.centering

    @property
    def agent_class(self) -> type[Agent]:
        return _find_agent(dict(self))

    @property
    def mode(self) -> Mode:
        """Decided by the config alone, never by the cache, since the modes round differently."""
        work = self.steps * self.work_in_a_step
        if self.compile is True or (self.compile == "auto" and work >= _STEPS_WORTH_COMPILING):
            return self.compile
        return "tape" if self.compile != "eager" and work >= _STEPS_WORTH_TAPING else False

    def plain(self) -> dict[str, Any]:
        """The options of the run's parts, in their sections. Where the run is kept is not one."""
        values = _without(self.model_dump(), [*self._unused, "out"])
        own = [key for key in Config.model_fields if key in values and key not in AgentOptions.model_fields]
        return {key: values[key] for key in (*own, *values)}

    def flat(self) -> dict[str, Any]:
        """Those that have an effect, by dotted key."""
        return flatten(_without(self.plain(), self._unused_by_the_task))

    def identity(self) -> dict[str, Any]:
        """The options that make an experiment what it is: not its seed, nor how it is carried out."""
        incidental = {"seed", *self.marked(INCIDENTAL)}
        return {key: value for key, value in self.flat().items() if key not in incidental}

    def structure(self) -> str:
        """Equal for runs that differ only in numbers and seeds."""
        blank = self.with_numbers(
            lambda key, value: (
                value if key.startswith(("env_", "net.", "behaviour_", "target_probs")) else None
            )
        )
        return repr(vars(blank) | {"seed": None, "out": None, "init": None})

    def changed(self, task: Task | None = None, **changes: Any) -> "Config":
        """A checked copy with new values, by dotted key. A task may leave more options without effect."""
        values: Any = self.plain() | {"out": self.out}
        for key, value in changes.items():
            *sections, last = key.split(".")
            functools.reduce(lambda part, name: part.setdefault(name, {}), sections, values)[last] = value
        config = parse(values, self._given | changes.keys(), task)
        kept = {*config.plain(), *flatten(config.plain())}
        config._unused |= {key: why for key, why in self._unused.items() if key not in kept}
        return config

    def given_in_vain(self) -> set[str]:
        """The keys that the user gave, and that have no effect."""
        return {key for key in self._given if self._cause(key)}

    def refuse(self, keys: Iterable[str]) -> None:
        for key in sorted(keys):
            # Only a network of the user's own has keys that we do not know.
            name = key if key.startswith("net.") and self.net.target is None else key.partition(".")[0]
            if name not in known_keys() | type(self).model_fields.keys():
                raise unknown_key(key, self.flat())
            siblings = [
                other for other in self.flat() if "." in key and other.startswith(key.partition(".")[0])
            ]
            close = difflib.get_close_matches(key, set(siblings) - {key}, n=1, cutoff=0.88)
            raise UsageError(
                f"{key}: has no effect with {self._cause(key)}"
                + "".join(f"; did you mean {k}?" for k in close)
            )

    def _cause(self, key: str) -> str | None:
        unused = self._unused | self._unused_by_the_task
        return next((why for name, why in unused.items() if f"{key}.".startswith(f"{name}.")), None)


def parse(values: dict[str, Any], given: Iterable[str] = (), task: Task | None = None) -> Config:
    """Check plain values, naming the first key that is wrong. Those that have no effect are left out.

    ``given`` are the dotted keys that the user set, which ``Config.given_in_vain`` answers for.
    """
    if not isinstance(values, dict) or "agent" not in values:
        raise UsageError("this is not the config of a run: it names no agent")
    agent = _find_agent(values)
    schema = _schema(agent.Options)
    cause = "online=true" if agent is agents.OnlineControl else f"algo={values.get('algo')}"
    unused = {key: cause for key in values if key not in schema.model_fields}
    unused |= _validated(schema, _without(values, unused)).unused(None)
    config = _validated(schema, _without(values, unused))
    config._unused, config._given = unused, frozenset(given)
    config._unused_by_the_task = config.unused(task) if task else {}
    config.check()
    return config


def stored_identity(values: dict[str, Any]) -> dict[str, Any]:
    """``Config.identity`` for a stored config, without importing any module that it names."""
    names = (values["agent"], values.get("method"), values.get("optimizer", {}).get("name"))
    if not any(map(is_path, names)):
        return parse(values).identity()
    incidental = {"seed", *(key for model in _our_models() for key in model.marked(INCIDENTAL))}
    return {key: value for key, value in flatten(values).items() if key not in incidental}


def refuse_changes(saved: Config, given: Config, *, extend: bool, place: object = "the run") -> None:
    """A run may go on for more steps, or under other circumstances, but as the same experiment."""
    before, after = (config.identity() | {"seed": config.seed} for config in (saved, given))
    for key in before | after:
        if before.get(key) != after.get(key) and not (extend and key == "steps"):
            raise UsageError(f"{key}: {place} was started with {before.get(key)!r}, not {after.get(key)!r}")


def flatten(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in values.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat


@functools.cache
def known_keys() -> frozenset[str]:
    """Every key of the built-in parts, sections included."""

    def keys(model: type[Options]) -> Iterable[str]:
        for name, field in model.model_fields.items():
            yield field.alias or name
            if isinstance(field.annotation, type) and issubclass(field.annotation, Options):
                yield from (f"{name}.{key}" for key in keys(field.annotation))

    return frozenset(key for model in _our_models() for key in keys(model))


def _our_models() -> list[type[Options]]:
    return [Config, *(agent.Options for agent in (*_AGENTS.values(), *_PREDICTION.values()))]


def unknown_key(key: str, others: Iterable[str] = ()) -> UsageError:
    known = {*known_keys(), *others, "resume"} - {key}
    close = sorted(other for other in known if other.endswith(f".{key}")) or difflib.get_close_matches(
        key, known, n=1
    )
    return UsageError(f"{key}: there is no such option" + (f"; did you mean {close[0]}?" if close else ""))


def _find_agent(values: dict[str, Any]) -> type[Agent]:
    name, method = str(values["agent"]), str(values.get("method"))
    if name == "prediction":
        if method not in _PREDICTION:
            raise UsageError(f"method: prediction takes {', '.join(_PREDICTION)}; got {method!r}")
        return _PREDICTION[method]
    if name == "replay" and _is_true(values.get("online")):
        return agents.OnlineControl
    return _AGENTS.get(name) or find_class("algo", name, Agent)


def _is_true(value: Any) -> bool:
    """As pydantic reads a flag."""
    return str(value).lower() in ("1", "1.0", "on", "t", "true", "y", "yes")


@functools.cache
def _schema(options: type[AgentOptions]) -> type[Config]:
    bases: Any = (Config,) if options is AgentOptions else (options, Config)
    return create_model("Config", __base__=bases)


def _without(values: dict[str, Any], keys: Iterable[str]) -> dict[str, Any]:
    values = {key: dict(value) if isinstance(value, dict) else value for key, value in values.items()}
    for key in keys:
        section, _, name = key.partition(".")
        if key in values:
            del values[key]
        elif isinstance(values.get(section), dict):
            values[section].pop(name, None)
    return values


def _validated(schema: type[Config], values: dict[str, Any]) -> Config:
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        problem = min(error.errors(), key=lambda found: found["type"] != "extra_forbidden")
    if isinstance(cause := problem.get("ctx", {}).get("error"), UsageError):
        raise cause
    key = ".".join(map(str, problem["loc"]))
    if problem["type"] == "extra_forbidden":
        raise unknown_key(key)
    if key.startswith("population."):
        raise UsageError(f"population: should be auto, or from 1 to 10,000; got {problem['input']!r}")
    if problem["type"] == "missing":
        raise UsageError(f"{key}: has no default here, so set it")
    if problem["type"] == "model_type" and key in schema.model_fields:
        section: Any = schema.model_fields[key].annotation
        raise UsageError(f"{key}: set its parts, as in {key}.{next(iter(section.model_fields))}=")
    message = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
    raise UsageError(f"{key}: {message}, got {problem['input']!r}" if key else message)
