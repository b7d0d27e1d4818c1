"""Q(λ) with the Stream-X rule as one jitted ``lax.scan`` over a gymnax environment: a peer."""

import time
from collections.abc import Callable

import gymnax
import jax
import jax.numpy as jnp
from jax.tree import map as tree_map

GAMMA, LAM = 0.99, 0.8


def normed(x: jax.Array) -> jax.Array:
    return jax.nn.leaky_relu((x - x.mean()) * jax.lax.rsqrt(x.var() + 1e-5))


def q_values(params: list, x: jax.Array) -> jax.Array:
    (first, first_bias), (second, second_bias), (last, last_bias) = params
    if x.ndim == 3:
        # At this size, patches and a matrix product are quicker than XLA's convolution.
        x = jnp.concatenate([x[i : i + 8, j : j + 8] for i in range(3) for j in range(3)], -1)
    x = normed(x @ first + first_bias).ravel()
    # Each task gets the layout of this matrix that XLA runs quicker.
    return last @ normed((second @ x if len(x) == len(second_bias) else x @ second) + second_bias) + last_bias


def observe(moments: tuple, x: jax.Array) -> tuple[tuple, jax.Array]:
    """Update a running mean and variance, and return the variance's inverse root too."""
    count, mean, variance = moments
    count, before = count + 1, x - mean
    mean = mean + before / count
    variance = variance + (before * (x - mean) - variance) / count
    return (count, mean, variance), jax.lax.rsqrt(variance + 1e-8)


def first_weights(key: jax.Array, obs: jax.Array, width: int, actions: int) -> list:
    first, features = ((36, 16), 1024) if obs.ndim == 3 else ((4, width), width)
    shapes = [(first, first[1]), ((features, width), width), ((actions, width), actions)]
    return [(0.05 * jax.random.normal(key, shape), jnp.zeros(biases)) for shape, biases in shapes]


def exploration(key: jax.Array, steps: int, actions: int, final: float) -> tuple:
    """For each step: the environment's key, whether to explore, and the action if so."""
    epsilon = jnp.maximum(final, 1 - jnp.arange(steps) / (0.2 * steps))
    keys, draws, picks = jax.random.split(key, 3)
    explore = jax.random.uniform(draws, (steps,)) < epsilon
    return jax.random.split(keys, steps), explore, jax.random.randint(picks, (steps,), 0, actions)


def timed(run: Callable, steps: int, seeds: int) -> float:
    """Steps a second over all seeds, without the time to compile."""
    keys = jax.random.key(0) if seeds == 1 else jax.random.split(jax.random.key(0), seeds)
    compiled = jax.jit(run if seeds == 1 else jax.vmap(run)).lower(keys).compile()
    started = time.perf_counter()
    jax.block_until_ready(compiled(keys))
    return seeds * steps / (time.perf_counter() - started)


def steps_per_second(steps: int, task: str, width: int, seeds: int = 1) -> float:
    env, env_params = gymnax.make(task)
    actions = env.num_actions

    def step(carry: tuple, inputs: tuple) -> tuple[tuple, jax.Array]:
        params, trace, peak, env_state, x, obs_moments, reward_moments, discounted = carry
        key, explore, random_action = inputs
        q, pull_back = jax.vjp(lambda p: q_values(p, x), params)
        action = jnp.where(explore, random_action, q.argmax())
        obs, env_state, reward, terminated, truncated, _ = env.step(key, env_state, action, env_params)
        done = terminated | truncated
        obs_moments, scale = observe(obs_moments, obs)
        next_x = (obs - obs_moments[1]) * scale
        discounted = GAMMA * discounted * (1 - done) + reward
        reward_moments, scale = observe(reward_moments, discounted)
        td_error = (
            jnp.clip(reward * scale, -10, 10)
            + GAMMA * (1 - done) * q_values(params, next_x).max()
            - q[action]
        )
        decay = GAMMA * LAM * (q[action] == q.max())
        trace = tree_map(lambda z, g: decay * z + g, trace, pull_back(jax.nn.one_hot(action, actions))[0])
        peak = tree_map(lambda m, z: jnp.maximum(0.99995 * m, abs(td_error * z)), peak, trace)
        params = tree_map(lambda w, z, m: w + 3e-4 * td_error * z / (m + 1e-8), params, trace, peak)
        trace = tree_map(lambda z: z * (1 - done), trace)
        return (params, trace, peak, env_state, next_x, obs_moments, reward_moments, discounted), reward

    def run(key: jax.Array) -> tuple:
        obs, env_state = env.reset(key, env_params)
        params = first_weights(key, obs, width, actions)
        zeros = tree_map(jnp.zeros_like, params)
        moments = [(0.0, jnp.zeros(shape), jnp.ones(shape)) for shape in (obs.shape, ())]
        start = (params, zeros, zeros, env_state, obs, *moments, 0.0)
        return jax.lax.scan(step, start, exploration(key, steps, actions, 0.01))

    return timed(run, steps, seeds)
