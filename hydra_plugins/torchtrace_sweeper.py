"""Hydra accepts sweepers only from this namespace, and imports it for every app, so this stays light."""

from hydra._internal.core_plugins.basic_sweeper import BasicSweeper


class TorchtraceSweeper(BasicSweeper):
    def sweep(self, arguments: list[str]) -> None:
        from torchtrace.cli.sweep import sweep

        sweep(self, [*self._parse_config(), *arguments])
