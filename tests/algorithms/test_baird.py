"""Baird's counterexample. The expected figures come from the book's equations, iterated in NumPy below."""

import numpy as np
import pytest
import torch

from benchmarks import baird
from tests import runs

FEATURES = np.array([[*(2 * np.eye(7)[i]), 1] for i in range(6)] + [[0, 0, 0, 0, 0, 0, 1, 2]])
START = np.array([1, 1, 1, 1, 1, 1, 10, 1.0])


def by_the_book(method, alpha, alpha_h=0.0, beta=0.0, sweeps=1000):
    w, theta, follow_on = START, np.zeros(8), np.ones(7)
    for _ in range(sweeps):
        errors, h = 0.99 * FEATURES[6] @ w - FEATURES @ w, FEATURES @ theta
        change = (follow_on * errors) @ FEATURES / 7 - 0.99 * h.mean() * FEATURES[6]
        w, theta = w + alpha * change, theta + alpha_h * ((errors - h) @ FEATURES / 7 - beta * theta)
        if method == "emphatic":
            follow_on = 1 + 0.99 * follow_on.sum() * np.eye(7)[6]
    return w


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize(
    ("name", "settings", "published"),
    [
        ("TD", (0.01,), (114.43, 6.85, 335.00)),
        ("TDC", (0.005, 0.05), (2.14, 6.63, -2.34)),
        ("TDRC", (2**-6, 2**-6, 1), (2.99, 6.35, -0.32)),
    ],
)
def test_expected_updates(name, settings, published):
    weights = baird.expected_updates(baird.METHODS[name], 1000)[-1]
    np.testing.assert_allclose(weights, by_the_book(name, *settings), rtol=1e-9)
    assert weights.tolist() == pytest.approx([published[0]] * 6 + list(published[1:]), abs=0.005)


@pytest.mark.usefixtures("float64")
def test_emphatic_td_takes_the_error_to_zero_in_expectation():
    weights = baird.expected_updates(baird.METHODS["Emphatic TD"], 300)[-1]
    np.testing.assert_allclose(weights, by_the_book("emphatic", 0.03, sweeps=300), rtol=1e-9)
    assert np.abs(FEATURES @ weights.numpy()).max() < 0.2


def test_td_diverges_and_tdrc_does_not(tmp_path):
    td, tdrc = (
        runs.train(f"algo={algo} preset=baird steps=3000", tmp_path / algo)[1]["rms_error"]
        for algo in ("td_lambda", "tdrc_lambda")
    )
    start = torch.tensor(FEATURES @ START).square().mean().sqrt()
    assert tdrc < start < td / 4
