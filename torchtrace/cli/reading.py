"""The one path from config files, a command line, a sweep's job or a call to a checked ``Config``."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast

from hydra import version
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.utils import setup_globals
from hydra.types import RunMode
from omegaconf import OmegaConf

from torchtrace.cli.arguments import PATH_KEYS, as_typed, quote_path
from torchtrace.errors import UsageError
from torchtrace.options import is_path
from torchtrace.training.config import Config, flatten, known_keys, parse, refuse_changes, unknown_key
from torchtrace.training.folder import RunFolder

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
_OF_DEFAULTS = {"config", "agent", "tuned", "step_size", "critic_step_size", *_CHOICES}
_UNSET = object()


class Layer(NamedTuple):
    source: str
    values: dict[str, Any]
    """By dotted key."""
    is_given: bool
    """Whether the user means each value, where a default applies only to the runs that use it."""


class Request(NamedTuple):
    config: Config
    folder: RunFolder | None
    """That of the run to go on with."""
    sources: dict[str, str]
    """For each key that does not have its part's default, where its value came from."""


# Hydra takes a tenth of a second to compose them.
_OUR_FILES: dict[tuple[str, ...], list[Layer]] = {}


def load_config(*overrides: str) -> Config:
    """The config that ``train.py`` would use with these arguments."""
    config = Reader().read_overrides(overrides).config
    config.refuse(config.given_in_vain())
    return config


class Reader:
    """Later layers win: the parts' defaults, ``conf/``, the user's files, and then the settings."""

    def __init__(self, directory: str | None = None, name: str = "config") -> None:
        setup_globals()
        version.setbase("1.3")
        search_path = create_config_search_path(str(CONF))
        if directory:
            place = f"file://{Path(directory.removeprefix('file://')).resolve()}"
            search_path.prepend("command-line", place, SearchPathQuery(provider="schema"))
        self._loader, self._name = ConfigLoaderImpl(search_path), name
        self._has_users_files = bool(directory) or name != "config"
        self._cache = {} if self._has_users_files else _OUR_FILES

    def is_hydras(self, key: str) -> bool:
        """Whether the key sets Hydra itself, or picks from a config group of the user's."""
        root = key.replace("/", ".").partition(".")[0]
        return root == "hydra" or (
            root not in _OF_DEFAULTS and self._loader.repository.group_exists(key.split("@")[0])
        )

    def refers_to_the_seed(self, overrides: Sequence[str]) -> bool:
        return "${seed" in repr((overrides, next(iter(self._cache.values()), None)))

    def read_overrides(self, overrides: Sequence[str]) -> Request:
        settings: dict[str, Any] = {}
        groups = []
        for line in map(as_typed, overrides):
            (override,) = OverridesParser.create().parse_overrides([quote_path(line)])
            if self.is_hydras(key := override.key_or_group):
                groups += [] if override.is_hydra_override() else [line]
            elif override.is_sweep_override():
                raise UsageError(
                    f"{key}: several values make a sweep, which needs -m; for a list, write [a,b]"
                )
            else:
                settings |= {key: _UNSET} if override.is_delete() else _dotted({key: override.value()})
        return self.read(settings, "command line", groups)

    def read(self, settings: dict[str, Any], source: str, groups: Sequence[str] = ()) -> Request:
        layers = self._layers(Layer(source, _dotted(settings), is_given=True), groups)
        given = [layer for layer in layers if layer.is_given]
        resume = next((layer.values["resume"] for layer in given[::-1] if "resume" in layer.values), None)
        if resume is None:
            return _request(layers, None)
        folder = RunFolder(str(resume))
        saved = folder.load_latest_config()
        request = _request(
            [Layer(str(folder.config_file), _dotted(saved.plain()), is_given=False), *given], folder
        )
        if request.config.out and RunFolder(request.config.out).path.resolve() != folder.path.resolve():
            raise UsageError("out: a run resumes in its own folder; to keep the original, resume a copy")
        refuse_changes(saved, request.config, extend=True)
        return request

    def _layers(self, settings: Layer, groups: Sequence[str]) -> list[Layer]:
        """A choice, such as ``algo``, brings in its defaults wherever it is made."""
        files = self._files(groups, {}) if self._has_users_files else []
        own = [layer for layer in files if layer.source.split("/")[0] not in _OF_DEFAULTS]
        chosen: dict[str, str] = {}
        layers: list[Layer] = []
        for layer in [*own, settings]:
            choices, values = self._choices(layer, is_file=layer is not settings)
            if choices.get("algo") not in (None, chosen.get("algo")) and "algo" in chosen:
                layers = [_without(earlier, "agent", "method") for earlier in layers]
            chosen, layers = chosen | choices, [*layers, layer._replace(values=values)]

        def defaults() -> list[Layer]:
            return [
                layer for layer in self._files(groups, chosen) if layer.source.split("/")[0] in _OF_DEFAULTS
            ]

        usual, final = (_last(some, "agent") for some in (defaults(), defaults() + layers))
        if usual != final and "algo" in chosen and chosen["algo"] != "own":
            raise UsageError(
                f"agent: algo={chosen['algo']} has the agent {usual}; choose another algo instead"
            )
        if not self._exists("agent", final):
            chosen["agent"] = "own"
            if "optimizer/adam" in (layer.source for layer in defaults()):
                chosen.setdefault("optimizer", "own")
        elif usual != final:
            if _last(layers, "algo") is None:
                raise UsageError("agent: is set by algo=, so choose that instead")
            chosen["agent"] = final
        return defaults() + layers

    def _choices(self, layer: Layer, *, is_file: bool) -> tuple[dict[str, str], dict[str, Any]]:
        """What a layer chooses, and its values with each choice under the key that records it."""
        choices, values = {}, dict(layer.values)
        if is_path(values.get("agent")):
            values.setdefault("algo", values["agent"])
        for group, (key, own_key) in _CHOICES.items():
            is_chosen = group in values
            name = values.pop(group) if is_chosen else values.get(key)
            if not is_chosen and name is None:
                continue
            name = "none" if name is None else str(name)
            if self._exists(group, name):
                choices[group], values[key] = name, None if name == "none" else name
            elif own_key and is_path(name):
                choices[group] = "auto" if group == "net" else "own"
                values |= {own_key: name} | ({"algo": name} if group == "algo" else {})
            elif is_chosen and not (is_file and key == group and values.keys() & {"agent", "method"}):
                names = ", ".join(sorted(set(self._loader.get_group_options(group)) - {"own"}))
                raise UsageError(f"{group}: there is no {name!r}; choose from {names}")
            else:  # a label of the user's own, or a class of torch's
                values[key] = name
        return choices, values

    def _exists(self, group: str, name: str) -> bool:
        return not is_path(name) and self._loader.repository.config_exists(f"{group}/{name}")

    def _files(self, groups: Sequence[str], chosen: dict[str, str]) -> list[Layer]:
        overrides = (*groups, *(f"{group}={name}" for group, name in sorted(chosen.items())))
        if overrides not in self._cache:
            _, repository = self._loader._parse_overrides_and_create_caching_repo(self._name, [])
            self._cache[overrides] = [
                _file_layer(
                    str(entry.config_path), self._loader._load_single_config(entry, repository).config
                )
                for entry in self._loader.compute_defaults_list(
                    self._name, list(overrides), RunMode.RUN
                ).defaults
                if not str(entry.config_path).startswith("hydra/")
            ]
        return self._cache[overrides]


def _file_layer(source: str, node: Any) -> Layer:
    values = cast(dict[str, Any], OmegaConf.to_container(node))
    hydra = values.pop("hydra", {}) if source != "config" else values.pop("hydra") and {}
    if place := hydra.get("run", {}).get("dir") or hydra.get("sweep", {}).get("dir"):
        values.setdefault("out", place)
    is_stored = values.pop("format", None) is not None
    return Layer(source, _dotted(values), not is_stored and source.split("/")[0] not in _OF_DEFAULTS)


def _request(layers: list[Layer], folder: RunFolder | None) -> Request:
    merged, sources, given = OmegaConf.create(flags={"allow_objects": True}), {}, set()
    for source, values, is_given in layers:
        for key, value in values.items():
            if key in PATH_KEYS and not isinstance(value, str | None):
                raise UsageError(f"{key}: is a path, so write it in quotes; got {value!r}")
            if value is _UNSET:
                section, _, name = key.rpartition(".")
                (OmegaConf.select(merged, section) or {}).pop(name, None)
            elif key != "resume":
                OmegaConf.update(merged, key, value)
                sources[key] = source
                given |= {key} if is_given else set()
    plain = cast(dict[str, Any], OmegaConf.to_container(merged))
    if references := [key for key, value in flatten(plain).items() if "${" in str(value)]:
        # They may refer to defaults, which only a parsed config has.
        known = parse(_nested({k: v for k, v in flatten(plain).items() if k not in references}))
        plain = cast(
            dict[str, Any], OmegaConf.to_container(OmegaConf.merge(known.plain(), merged), resolve=True)
        )
    config = parse(plain, given)
    for key in (
        plain.keys() - type(config).model_fields.keys() - known_keys() - {k.split(".")[0] for k in given}
    ):
        raise UsageError(f"{unknown_key(key, config.flat())} (in {sources.get(key, 'a config file')})")
    return Request(config, folder, sources)


def _dotted(values: dict[str, Any]) -> dict[str, Any]:
    """One level only, since what is deeper belongs to a constructor, and may have keys of any kind."""
    dotted: dict[str, Any] = {}
    for key, value in values.items():
        is_section = isinstance(value, dict) and "." not in str(key)
        dotted |= {f"{key}.{name}": item for name, item in value.items()} if is_section else {str(key): value}
    return dotted


def _nested(values: dict[str, Any]) -> dict[str, Any]:
    node = OmegaConf.create()
    for key, value in values.items():
        OmegaConf.update(node, key, value)
    return cast(dict[str, Any], OmegaConf.to_container(node))


def _last(layers: list[Layer], key: str) -> Any:
    return next((layer.values[key] for layer in reversed(layers) if key in layer.values), None)


def _without(layer: Layer, *keys: str) -> Layer:
    return layer._replace(values={key: value for key, value in layer.values.items() if key not in keys})
