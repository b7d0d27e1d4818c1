"""Slow, obvious definitions in float64, which share no code with the library."""

from dataclasses import dataclass

import numpy as np


@dataclass
class Move:
    """One transition, with what is known about the state that it leads to."""

    reward: float
    terminated: bool
    truncated: bool
    q: np.ndarray
    pi: np.ndarray
    action: int
    mu: float
    gamma: float = 1.0
    lam: float = 1.0
    sigma: float = 1.0


def action_value_return(method, moves, rho_max=np.inf):
    """The return of the first of ``moves``, from each method's own textbook recursion."""
    move, rest = moves[0], moves[1:]
    if move.terminated:
        return move.reward
    expected, best = move.pi @ move.q, move.q.max()
    if move.truncated:
        return move.reward + move.gamma * (best if method in ("watkins", "peng") else expected)
    taken, p, lam, sigma = move.q[move.action], move.pi[move.action], move.lam, move.sigma
    rho = p / move.mu
    bootstrap = {"expected_sarsa": expected, "peng": best}.get(method, taken)
    later = action_value_return(method, rest, rho_max) if rest else bootstrap
    mixed = (1 - lam) * bootstrap + lam * later
    others = expected - p * taken
    weight = sigma * min(rho, rho_max) + (1 - sigma) * p
    worth = {
        "sarsa": mixed,
        "expected_sarsa": mixed,
        "peng": mixed,
        "tree_backup": others + p * mixed,
        "watkins": mixed if taken == best else best,
        "retrace": expected + min(1, rho) * (mixed - taken),
        "control_variate": expected + weight * (mixed - taken),
        "sampled": expected + sigma * rho * (taken - expected) + weight * (mixed - taken),
    }[method]
    return move.reward + move.gamma * worth


def n_step_return(rewards, final_value, gamma):
    return sum(gamma**k * reward for k, reward in enumerate(rewards)) + gamma ** len(rewards) * final_value


def truncated_lambda_return(rewards, next_values, gamma, lam):
    """The weighted mean of the k-step returns, with the rest of the weight on the longest."""
    horizon = len(rewards)
    steps = [n_step_return(rewards[:k], next_values[k - 1], gamma) for k in range(1, horizon + 1)]
    return sum((1 - lam) * lam**k * g for k, g in enumerate(steps[:-1])) + lam ** (horizon - 1) * steps[-1]


def online_lambda_return(features, rewards, start, alpha, gamma, lam):
    """The weights after each step of one episode, redoing every update at every horizon."""
    weights, history, next_values = start, [], []
    for horizon in range(1, len(rewards) + 1):
        next_values.append(weights @ features[horizon])
        weights = start
        for t in range(horizon):
            target = truncated_lambda_return(rewards[t:horizon], next_values[t:], gamma, lam)
            weights = weights + alpha * (target - weights @ features[t]) * features[t]
        history.append(weights)
    return history
