"""Redraws the random-walk figures, and prints the best errors: python -m benchmarks.book_figures"""

import argparse
from functools import partial
from pathlib import Path

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from benchmarks import book_experiments as experiments
from torchtrace import returns

NS = [1, 2, 4, 8, 16, 32, 64, 128, 256, 512]
LAMS = [0, 0.4, 0.8, 0.9, 0.95, 0.975, 0.99, 1]
# Finer where the long backups have their best step sizes.
ALPHAS = torch.cat(
    [torch.arange(0, 0.03, 0.005), torch.arange(0.04, 0.1, 0.02), torch.arange(0.1, 0.2, 0.025)]
)
ALPHAS = torch.cat([ALPHAS, torch.linspace(0.2, 1, 17)])
SIGMAS, DECAYS = [0, 0.25, 0.5, 0.75, 1, 1], [1, 1, 1, 1, 1, 0.95]


def draw_step_sizes(axes: Axes, title: str, labels: list[str], errors: Tensor) -> None:
    errors = errors.nan_to_num(1, 1).clamp(max=1)
    for label, curve in zip(labels, errors, strict=True):
        axes.plot(ALPHAS, curve, label=label)
    axes.set(title=title, xlabel="α", ylabel="RMS error, first 10 episodes", xlim=(0, 1), ylim=(0.25, 0.55))
    best = [
        f"{label} {e.min():.3f} ({ALPHAS[e.argmin()]:.3g})" for label, e in zip(labels, errors, strict=True)
    ]
    print(f"{title}: {', '.join(best)}", flush=True)


def draw_sigmas(axes: Axes, title: str, errors: Tensor) -> None:
    labels = [f"σ={s}" if d == 1 else f"σ×{d} an episode" for s, d in zip(SIGMAS, DECAYS, strict=True)]
    for label, curve in zip(labels, errors, strict=True):
        axes.plot(range(1, len(curve) + 1), curve, label=label)
    axes.set(title=title, xlabel="episode", ylabel="RMS error", xlim=(1, 50), ylim=(0, 0.55))
    means = [f"{label} {curve.mean():.3f}" for label, curve in zip(labels, errors, strict=True)]
    print(f"{title}: {', '.join(means)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=400)
    parser.add_argument("--out", type=Path, default=Path(__file__).parents[1] / "docs" / "figures")
    arguments = parser.parse_args()
    runs = arguments.runs
    torch.set_num_threads(1)
    book, sigma = Figure((13, 9), layout="constrained"), Figure((13, 4.5), layout="constrained")
    panels, lam_labels = iter(book.subplots(2, 2).flat), [f"λ={lam}" for lam in LAMS]

    n_step = [partial(returns.n_step_return, n=n) for n in NS]
    errors = experiments.forward_view(n_step, ALPHAS, runs, fixed=False)
    draw_step_sizes(next(panels), "Figure 7.2: n-step TD", [f"n={n}" for n in NS], errors)
    offline = [partial(returns.lambda_return, lam=lam) for lam in LAMS]
    errors = experiments.forward_view(offline, ALPHAS, runs, fixed=True)
    draw_step_sizes(next(panels), "Figure 12.3: offline λ-return", lam_labels, errors)
    for title, kind in (("Figure 12.6: TD(λ)", "accumulating"), ("Figure 12.8: true online TD(λ)", "dutch")):
        draw_step_sizes(next(panels), title, lam_labels, experiments.backward_view(kind, LAMS, ALPHAS, runs))
    errors = experiments.forward_view(offline, ALPHAS, runs, fixed=False)
    draw_step_sizes(
        Figure().subplots(), "Offline λ-return from current weights (not drawn)", lam_labels, errors
    )

    for axes, form, stored in zip(
        sigma.subplots(1, 2), ("sampled", "control_variate"), (True, False), strict=True
    ):
        errors = experiments.q_sigma(SIGMAS, DECAYS, runs, form=form, stored=stored)
        draw_sigmas(axes, f"Q(σ), {form}, {'stored' if stored else 'current'} values", errors)

    arguments.out.mkdir(parents=True, exist_ok=True)
    for name, figure in (("book", book), ("q_sigma", sigma)):
        for axes in figure.axes:
            axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
            axes.spines[["top", "right"]].set_visible(False)
        figure.savefig(arguments.out / f"{name}.png", dpi=90)


if __name__ == "__main__":
    main()
