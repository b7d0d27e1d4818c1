"""Turns Hydra's configs and overrides into a checked ``Config``."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

from hydra import compose, initialize_config_dir
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.utils import create_config_search_path
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from torchtrace.errors import UsageError
from torchtrace.training.config import Config, flatten, parse
from torchtrace.training.relevance import ignored_options, refuse_changes

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries conf/ inside the package; a checkout keeps it beside the package.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
# The key at which each config group records its choice.
_CHOICES = {"algo": "algo", "optimizer": "optimizer.name", "net": "net.kind", "preset": "preset"}


def load_config(*overrides: str) -> Config:
    """The config that ``train.py`` would use with these arguments."""
    with initialize_config_dir(str(CONF), version_base="1.3"):
        config = checked(compose("config", list(overrides)))
    refuse_ignored(config, keys_set_by(overrides))
    return config


def checked(composed: DictConfig) -> Config:
    values = cast(dict[str, Any], OmegaConf.to_container(composed, resolve=True))
    values.pop("hydra", None)
    values.pop("resume", None)
    return parse(values)


def resumed(saved: Config, given: Config, keys: Sequence[str]) -> Config:
    """A run's own config, with what the command line may change. It may repeat the rest, but not alter it."""
    named = {_CHOICES.get(key, key) for key in keys} - {"out"}
    values = given.flat()
    config = saved.changed(**{key: values[key] for key in values if key in named})
    refuse_changes(saved, config)
    return config


def set_in_file(config: Config) -> list[str]:
    """The keys to which a user's own config file has given values of its own."""
    values = config.flat()
    choices = {group: values[key] for group, key in _CHOICES.items()}
    known = [
        f"{group}={name}" for group, name in choices.items() if (CONF / group / f"{name}.yaml").is_file()
    ]
    loader = ConfigLoaderImpl(create_config_search_path(str(CONF)))
    usual = checked(loader.load_configuration("config", known, RunMode.RUN)).flat()
    if usual["algo"] == config.algo and (usual["agent"], usual["method"]) != (config.agent, config.method):
        raise UsageError(f"algo: in a file, choose it under defaults, as '- override algo: {config.algo}'")
    return [key for key in values if values[key] != usual.get(key)]


def override_keys(overrides: Sequence[str]) -> list[str]:
    return [override.key_or_group for override in OverridesParser.create().parse_overrides(list(overrides))]


def keys_set_by(overrides: Sequence[str]) -> list[str]:
    """Like ``override_keys``, but a dict, as in ``epsilon={end:0.1}``, counts as its dotted keys."""
    parsed = OverridesParser.create().parse_overrides(list(overrides))
    return [key for override in parsed for key in flatten({override.key_or_group: override.value()})]


def refuse_ignored(config: Config, keys: Sequence[str]) -> None:
    for ignored, cause in ignored_options(config).items():
        if ignored in keys:
            raise UsageError(f"{ignored}: has no effect with {cause}")
