"""Turns Hydra's configs and overrides into a checked ``Config``."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

from hydra import compose, initialize_config_dir
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import DictConfig, OmegaConf

from torchtrace.errors import UsageError
from torchtrace.training.config import Config, parse
from torchtrace.training.relevance import ignored_options

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries conf/ inside the package; a checkout keeps it beside the package.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"


def load_config(*overrides: str) -> Config:
    """The config that ``train.py`` would use with these arguments."""
    with initialize_config_dir(str(CONF), version_base="1.3"):
        config = checked(compose("config", list(overrides)))
    refuse_ignored(config, override_keys(overrides))
    return config


def checked(composed: DictConfig) -> Config:
    return parse(cast(dict[str, Any], OmegaConf.to_container(composed, resolve=True)))


def override_keys(overrides: Sequence[str]) -> list[str]:
    return [override.key_or_group for override in OverridesParser.create().parse_overrides(list(overrides))]


def refuse_ignored(config: Config, keys: Sequence[str]) -> None:
    for ignored, cause in ignored_options(config).items():
        if ignored in keys:
            raise UsageError(f"{ignored}: has no effect with {cause}")
