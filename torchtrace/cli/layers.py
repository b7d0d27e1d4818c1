"""Config files as layers of values, found through Hydra's groups and defaults lists."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from hydra import version
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.utils import setup_globals
from hydra.types import RunMode
from omegaconf import OmegaConf

from torchtrace.errors import UsageError
from torchtrace.options import is_path

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries conf/ inside the package; a checkout keeps it beside the package.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
# The key at which each choice is recorded, and that at which a class of the user's is.
_CHOICES = {
    "algo": ("algo", "agent"),
    "optimizer": ("optimizer.name", "optimizer.name"),
    "net": ("net.kind", "net._target_"),
    "preset": ("preset", None),
}
_GROUPS_OF_DEFAULTS = {"config", "agent", "tuned", "step_size", "agent_step_size", "paired", *_CHOICES}


class Layer(NamedTuple):
    source: str
    values: dict[str, Any]
    """By dotted key."""
    is_given: bool
    """Whether the user means each value, where a default applies only to the runs that use it."""

    @property
    def is_default(self) -> bool:
        return self.source.split("/")[0] in _GROUPS_OF_DEFAULTS


# Hydra takes a tenth of a second to compose them.
_OUR_LAYERS: dict[tuple[str, ...], list[Layer]] = {}


class ConfigFiles:
    """Ours, and those in the user's ``directory``. ``name`` is the primary one's."""

    def __init__(self, directory: str | None = None, name: str = "config") -> None:
        setup_globals()
        version.setbase("1.3")
        search_path = create_config_search_path(str(CONF))
        if directory:
            place = f"file://{Path(directory.removeprefix('file://')).resolve()}"
            search_path.prepend("command-line", place, SearchPathQuery(provider="schema"))
        self._loader, self._name = ConfigLoaderImpl(search_path), name
        self._has_users_files = bool(directory) or name != "config"
        self._cache = {} if self._has_users_files else _OUR_LAYERS

    @classmethod
    def of_launch(cls, hydra_config: Any) -> "ConfigFiles":
        paths = {source.provider: source.path for source in hydra_config.runtime.config_sources}
        return cls(paths.get("command-line"), hydra_config.job.config_name)

    def is_hydras(self, key: str) -> bool:
        """Whether the key sets Hydra itself, or picks from a config group of the user's."""
        root = key.replace("/", ".").partition(".")[0]
        if root == "hydra" or root in _GROUPS_OF_DEFAULTS:
            return root == "hydra"
        return self._loader.repository.group_exists(key.partition("@")[0])

    def layers(self, settings: Layer, groups: Sequence[str]) -> list[Layer]:
        """The defaults, the user's files, and the settings. A choice made in any brings its defaults."""
        chosen: dict[str, str] = {}
        given: list[Layer] = []
        files = self._load(groups, {}) if self._has_users_files else []
        for layer in [*(file for file in files if not file.is_default), settings]:
            choices, values = self._choices(layer, is_file=layer is not settings)
            if "algo" in choices and last(given, "algo") not in (None, values["algo"]):
                given = [_without(earlier, "agent", "method") for earlier in given]
            chosen |= choices
            given.append(layer._replace(values=values))
        chosen |= self._agents_choices(self._defaults(groups, chosen), given, chosen)
        return self._defaults(groups, chosen) + given

    def _choices(self, layer: Layer, *, is_file: bool) -> tuple[dict[str, str], dict[str, Any]]:
        """What a layer chooses, and its values with each choice under the key that records it."""
        choices, values = {}, dict(layer.values)
        if is_path(values.get("agent")):
            values.setdefault("algo", values["agent"])
        for group, (key, own_key) in _CHOICES.items():
            is_chosen = group in values
            if not is_chosen and values.get(key) is None:
                continue
            named = values.get(key) if key != group else None
            name = str((values.pop(group) if is_chosen else values[key]) or "none")
            is_label = is_file and (
                group == "preset" or (group == "algo" and values.keys() & {"agent", "method"})
            )
            if self._exists(group, name):
                choices[group], values[key] = name, None if name == "none" else name
            elif (
                own_key and is_path(name) and not (is_label and "agent" in values and values["agent"] != name)
            ):
                choices[group] = "auto" if group == "net" else "own"
                values |= {own_key: name, "algo": name} if group == "algo" else {own_key: name}
            elif is_chosen and not (is_label and (group == "algo" or not layer.is_given)):
                names = ", ".join(sorted(set(self._loader.get_group_options(group)) - {"own"}))
                raise UsageError(f"{group}: there is no {name!r}; choose from {names}")
            else:  # a label of the user's own, or a class of torch's
                values[key] = name
            if is_chosen and named is not None:  # as in optimizer=adamw optimizer.name=NAdam
                values[key] = named
        return choices, values

    def _agents_choices(
        self, defaults: list[Layer], given: list[Layer], chosen: dict[str, str]
    ) -> dict[str, str]:
        """An agent that does not come from its group's file must not get the defaults of another."""
        usual, agent = last(defaults, "agent"), last(defaults + given, "agent")
        if agent != usual and chosen.get("algo", "own") != "own":
            raise UsageError(
                f"agent: algo={chosen['algo']} has the agent {usual}; choose another algo instead"
            )
        if not self._exists("agent", agent):
            is_untouched = "optimizer" not in chosen and "optimizer/adam" in (
                layer.source for layer in defaults
            )
            return {"agent": "own", "optimizer": "own"} if is_untouched else {"agent": "own"}
        if agent != usual and last(given, "algo") is None:
            raise UsageError("agent: is set by algo=, so choose that instead")
        return {} if agent == usual else {"agent": agent}

    def _exists(self, group: str, name: str) -> bool:
        return not is_path(name) and self._loader.repository.config_exists(f"{group}/{name}")

    def _defaults(self, groups: Sequence[str], chosen: dict[str, str]) -> list[Layer]:
        return [layer for layer in self._load(groups, chosen) if layer.is_default]

    def _load(self, groups: Sequence[str], chosen: dict[str, str]) -> list[Layer]:
        loader = self._loader
        overrides = (*groups, *(f"{group}={name}" for group, name in sorted(chosen.items())))
        if overrides not in self._cache:
            _, repository = loader._parse_overrides_and_create_caching_repo(self._name, [])
            entries = loader.compute_defaults_list(self._name, list(overrides), RunMode.RUN).defaults
            self._cache[overrides] = [
                _layer(str(entry.config_path), loader._load_single_config(entry, repository).config)
                for entry in entries
                if not str(entry.config_path).startswith("hydra/")
            ]
        return self._cache[overrides]


def dotted(values: dict[str, Any]) -> dict[str, Any]:
    """One level only, since what is deeper belongs to a constructor, and may have keys of any kind."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        is_section = isinstance(value, dict) and "." not in str(key)
        flat |= {f"{key}.{name}": item for name, item in value.items()} if is_section else {str(key): value}
    return flat


def last(layers: list[Layer], key: str) -> Any:
    return next((layer.values[key] for layer in reversed(layers) if key in layer.values), None)


def _layer(source: str, node: Any) -> Layer:
    values: Any = OmegaConf.to_container(node)
    hydra, is_stored = values.pop("hydra", {}), values.pop("format", None) is not None
    place = hydra.get("run", {}).get("dir") or hydra.get("sweep", {}).get("dir")
    if place and source != "config":
        values.setdefault("out", place)
    layer = Layer(source, dotted(values), is_given=False)
    return layer._replace(is_given=not (is_stored or layer.is_default))


def _without(layer: Layer, *keys: str) -> Layer:
    return layer._replace(values={key: value for key, value in layer.values.items() if key not in keys})
