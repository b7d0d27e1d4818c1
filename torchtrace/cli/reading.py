"""The one path from config files, a command line, a sweep's job or a call to a checked ``Config``."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import DictConfig, OmegaConf

from torchtrace.cli.arguments import PATH_KEYS, as_typed, quote_path
from torchtrace.cli.layers import ConfigFiles, Layer, dotted, last
from torchtrace.errors import UsageError
from torchtrace.training.config import Config, known_keys, parse, refuse_changes, unknown_key
from torchtrace.training.folder import RunFolder

_UNSET = object()


class Request(NamedTuple):
    config: Config
    folder: RunFolder | None
    """That of the run to go on with."""
    sources: dict[str, str]
    """For each key that does not have its part's default, where its value came from."""
    has_references: bool
    """Whether any value was written as ``${key}``."""


def load_config(*overrides: str) -> Config:
    """The config that ``train.py`` would use with these arguments."""
    config = read_overrides(ConfigFiles(), overrides).config
    config.refuse(config.given_in_vain())
    return config


def read_overrides(files: ConfigFiles, overrides: Sequence[str]) -> Request:
    settings: dict[str, Any] = {}
    groups = []
    for line in map(as_typed, overrides):
        (override,) = OverridesParser.create().parse_overrides([quote_path(line)])
        if files.is_hydras(key := override.key_or_group):
            groups += [] if override.is_hydra_override() else [line]
        elif override.is_sweep_override():
            raise UsageError(f"{key}: several values make a sweep, which needs -m; for a list, write [a,b]")
        else:
            settings |= {key: _UNSET} if override.is_delete() else dotted({key: override.value()})
    return read(files, settings, "command line", groups)


def read(files: ConfigFiles, settings: dict[str, Any], source: str, groups: Sequence[str] = ()) -> Request:
    layers = files.layers(Layer(source, dotted(settings), is_given=True), groups)
    given = [layer for layer in layers if layer.is_given]
    if last(given, "resume") is None:
        return _request(layers, None)
    folder = RunFolder(str(last(given, "resume")))
    saved = folder.load_latest_config()
    request = _request(
        [Layer(str(folder.config_file), dotted(saved.plain()), is_given=False), *given], folder
    )
    if request.config.out and RunFolder(request.config.out).path.resolve() != folder.path.resolve():
        raise UsageError("out: a run resumes in its own folder; to keep the original, resume a copy")
    refuse_changes(saved, request.config, extend=True)
    return request


def _request(layers: list[Layer], folder: RunFolder | None) -> Request:
    entries = [(key, value) for layer in layers for key, value in layer.values.items() if key != "resume"]
    sources = {key: layer.source for layer in layers for key in layer.values}
    given = {
        key
        for layer in layers
        if layer.is_given
        for key, value in layer.values.items()
        if value is not _UNSET
    }
    merged, literal = _merged(entries), [(key, value) for key, value in entries if "${" not in str(value)]
    if has_references := len(literal) < len(entries):
        # They may refer to defaults, which only a parsed config has.
        merged = OmegaConf.merge(parse(_plain(_merged(literal))).plain(), merged)  # type: ignore[assignment]
    values = _plain(merged)
    config = parse(values, given - {"resume"})
    known = {*type(config).model_fields, *known_keys(), *(key.partition(".")[0] for key in given)}
    for key in values.keys() - known:  # a default for no part at all
        raise UsageError(f"{unknown_key(key, config.flat())} (in {sources.get(key, 'a config file')})")
    return Request(config, folder, sources, has_references)


def _merged(entries: list[tuple[str, Any]]) -> DictConfig:
    merged = OmegaConf.create()
    for key, value in entries:
        if key in PATH_KEYS and not isinstance(value, str | None):
            raise UsageError(f"{key}: is a path, so write it in quotes; got {value!r}")
        if value is _UNSET:
            section, _, name = key.rpartition(".")
            if isinstance(holder := OmegaConf.select(merged, section), DictConfig):
                holder.pop(name, None)
        else:
            OmegaConf.update(merged, key, value)
    return merged


def _plain(node: DictConfig) -> Any:
    return OmegaConf.to_container(node, resolve=True)
