"""Redraws the figures of Baird's counterexample and of access control."""

import tempfile
from pathlib import Path

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks import baird
from torchtrace.cli.reading import load_config
from torchtrace.envs.continuing import PAYMENTS, SERVERS, Baird
from torchtrace.report.curves import logged
from torchtrace.report.panels import COLOURS, tidy
from torchtrace.report.statistics import estimate
from torchtrace.runtime import Shelf
from torchtrace.training.run import Run

QUEUE = "algo=sarsa_lambda env=torchtrace/AccessControl-v0 epsilon.start=0.1 epsilon.end=0.1 steps=1e6"
QUEUE += " log_every=50000 evaluation.episodes=0"
DIFFERENTIAL, SEEDS = "centering=true gamma=1", 10
TITLES = {"TD": "Figure 11.2: ", "TDC": "Figure 11.5: ", "TDRC": "", "Emphatic TD": "Figure 11.6: "}


def draw_baird(axes: Axes, name: str) -> None:
    weights = baird.expected_updates(baird.METHODS[name], 1000)
    errors = (weights @ Baird().features.T).square().mean(1).sqrt()
    for label, column, colour in zip(("w₁ to w₆", "w₇", "w₈"), weights[:, 5:].T, COLOURS, strict=False):
        axes.plot(column, label=label, color=colour)
    axes.plot(errors, "k--", label="RMS value error")
    axes.set(title=TITLES[name] + name, xlabel="Sweeps")
    print(name, *(f"{weight:.2f}" for weight in weights[-1, 5:]), f"error {errors[-1]:.3f}", flush=True)


def queue_runs(options: str, shift: int, shelf: Shelf) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The logged steps, each seed's reward rates without the shift, and each seed's final values."""
    rates, values = [], []
    for seed in range(SEEDS):
        with tempfile.TemporaryDirectory() as out:
            line = f"{QUEUE} {options} env_kwargs.shift={shift} seed={seed} out={out}"
            run = Run(load_config(*line.split()), None, shelf)
            run.train()
            steps, rate = logged(run.folder, "charts/reward_rate")
        rates.append(rate - shift)
        values.append(run.policy().values(np.arange((SERVERS + 1) * len(PAYMENTS))))
    return steps, np.array(rates), np.array(values)


def draw_queue(policy: Axes, worth: Axes, centred: Axes, discounted: Axes) -> None:
    shelf = Shelf()
    for axes, options in ((discounted, "gamma=0.99"), (centred, DIFFERENTIAL)):
        for shift, colour, style in zip((-8, 8, 0), COLOURS, ("-", "--", ":"), strict=False):
            steps, rates, values = queue_runs(options, shift, shelf)
            middle, low, high = estimate(rates)
            axes.plot(steps / 1e6, middle, style, color=colour, label=f"rewards {shift:+}")
            axes.fill_between(steps / 1e6, low, high, color=colour, alpha=0.15, linewidth=0)
            last = estimate(rates[:, -2:].mean(1))
            print(options, shift, "the last tenth: {:.3f} ({:.3f} to {:.3f})".format(*last), flush=True)
        axes.set(title=f"Sarsa(λ), {options}", xlabel="Million steps", ylabel="Reward rate, less the shift")
    centred.sharey(discounted)
    q = values.mean(0).reshape(SERVERS + 1, len(PAYMENTS), 2)
    policy.pcolormesh(range(1, SERVERS + 1), range(4), q[1:].argmax(-1).T, cmap="Blues", vmin=0, vmax=2)
    policy.set(title="Figure 10.5: accepted (shaded)", xlabel="Free servers", ylabel="Priority")
    policy.set_yticks(range(4), PAYMENTS)
    for payment, best, colour in zip(PAYMENTS, q.max(-1).T, COLOURS, strict=False):
        worth.plot(best, label=f"priority {payment}", color=colour)
    worth.set(title="Figure 10.5: the best action's value", xlabel="Free servers")


def main() -> None:
    figure = Figure((14, 6.5), layout="constrained")
    upper, lower = figure.subplots(2, 4)
    draw_queue(*lower)
    torch.set_default_dtype(torch.float64)
    for axes, name in zip(upper, baird.METHODS, strict=True):
        draw_baird(axes, name)
    for axes in figure.axes:
        tidy(axes)
    for axes in (upper[0], *lower[1:3]):
        axes.legend(frameon=False)
    figure.savefig(Path(__file__).parents[1] / "docs/figures/continuing.png", dpi=90)


if __name__ == "__main__":
    main()
