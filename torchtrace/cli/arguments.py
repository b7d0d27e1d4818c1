"""Keeps Hydra from misreading the command line or the user's file.

Hydra would check each setting against the files in ``conf/``, but options belong to their parts. So
settings pass through it under a prefix, which ``as_typed`` takes off again.
"""

import re
from pathlib import Path
from typing import Any

import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.types import Quote, QuotedString
from omegaconf import OmegaConf

from torchtrace import migrations
from torchtrace.errors import UsageError

PATH_KEYS = ("out", "resume", "init", "behaviour", "target")
_PREFIXES = {"": "++set.", "+": "++add.", "++": "++force.", "~": "++unset."}
_OVERRIDE = re.compile(r"([+~]*)([^=]*)(=?)(.*)", re.S)


def split(line: str) -> tuple[str, str, str]:
    """An override's sign, key and value."""
    match = _OVERRIDE.fullmatch(line)
    assert match is not None
    return match[1], match[2], match[4]


def hidden(line: str) -> str:
    sign, key, value = split(quote_path(line))
    if sign not in _PREFIXES or (sign != "~" and "=" not in line):
        raise UsageError(f"{line}: write an option as KEY=VALUE")
    return f"{_PREFIXES[sign]}{key}={value}"


def as_typed(line: str) -> str:
    for sign, prefix in _PREFIXES.items():
        if line.startswith(prefix):
            return (sign + line.removeprefix(prefix)).removesuffix("=" if sign == "~" else "")
    return line


def quote_path(line: str) -> str:
    """A path is text, whatever Hydra's grammar would make of it."""
    sign, key, value = split(line)
    is_quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "'\""
    if key not in PATH_KEYS or is_quoted or value in ("null", ""):
        return line
    return f"{sign}{key}={quoted(value)}"


def quoted(path: Path | str) -> str:
    return QuotedString(str(path), Quote.single).with_quotes()


def register_file(directory: str | None, name: str | None) -> str:
    """The name under which Hydra finds the primary config: the user's file on top of ours, or ours alone."""
    stem = Path(directory or ".", name or "config")
    path = next(
        (file for file in (stem, *(Path(f"{stem}.{end}") for end in ("yaml", "yml"))) if file.is_file()), None
    )
    if name in (None, "config", "config.yaml") and not (directory and (path or name)):
        return "config"
    if path is None:
        raise UsageError(f"--config-name: there is no file {stem}{'' if stem.suffix else '.yaml'}")
    values: Any = OmegaConf.to_container(OmegaConf.load(path))
    if not isinstance(values, dict):
        raise UsageError(f"{path}: must hold KEY: VALUE lines")
    # As text, so that a folder 2024_01_02 is not read as a number.
    texts = yaml.load(path.read_bytes(), yaml.BaseLoader) or {}
    values |= {key: texts[key] for key in PATH_KEYS if isinstance(values.get(key), int | float)}
    if migrations.is_stored_config(values):
        values = migrations.config(values) | {"format": migrations.FORMAT}
    sweeper = values.get("hydra", {}).get("sweeper", {})
    if sweeper.get("params"):
        sweeper["params"] = {hidden(f"{key}=")[:-1]: value for key, value in sweeper["params"].items()}
    defaults = values.pop("defaults", None) or []
    defaults = [
        *([] if _includes_ours(defaults, path.parent) else ["config"]),
        *defaults,
        *([] if "_self_" in defaults else ["_self_"]),
    ]
    ConfigStore.instance().store("your file", {"defaults": defaults, **values})
    return "your file"


def _includes_ours(defaults: list[Any], directory: Path, depth: int = 0) -> bool:
    names = [entry.removeprefix("/").removesuffix(".yaml") for entry in defaults if isinstance(entry, str)]
    files = [file for name in names if (file := directory / f"{name}.yaml").is_file() and depth < 10]
    nested: list[Any] = [OmegaConf.to_container(OmegaConf.load(file)) for file in files]
    return "config" in names or any(
        _includes_ours(each.get("defaults", []), directory, depth + 1) for each in nested
    )
