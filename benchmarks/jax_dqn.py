"""``algo=dqn n=4`` as one jitted ``lax.scan``, with gymnax's CartPole and the buffer in the loop: a peer."""

import gymnax
import jax
import jax.numpy as jnp
from jax.tree import leaves
from jax.tree import map as tree_map

from benchmarks.jax_streaming import GAMMA, exploration, first_weights, observe, timed

N, BATCH, CAPACITY, UPDATE_EVERY, TARGET_EVERY = 4, 64, 100_000, 2, 24


def q_values(params: list, x: jax.Array) -> jax.Array:
    for weight, bias in params[:-1]:
        x = x @ weight + bias
        x = jax.nn.leaky_relu(
            (x - x.mean(-1, keepdims=True)) * jax.lax.rsqrt(x.var(-1, keepdims=True) + 1e-5)
        )
    return x @ params[-1][0].T + params[-1][1]


def standardised(moments: tuple, x: jax.Array) -> jax.Array:
    return jnp.clip((x - moments[1]) * jax.lax.rsqrt(moments[2] + 1e-8), -10, 10)


def loss(params: list, target: list, ring: tuple, starts: jax.Array, moments: tuple) -> jax.Array:
    """Only each window's last state is evaluated. A time limit counts as a termination, which is cheaper."""
    obs, action, reward, done = ring
    window = starts[:, None] + jnp.arange(N)
    goes_on = jnp.cumprod(GAMMA * (1 - done[window]), 1)
    weights = jnp.concatenate([jnp.ones((BATCH, 1)), goes_on[:, :-1]], 1)
    goal = (weights * reward[window]).sum(1) * jax.lax.rsqrt(moments[1][2] + 1e-8)
    goal += goes_on[:, -1] * q_values(target, standardised(moments[0], obs[starts + N])).max(1)
    q = q_values(params, standardised(moments[0], obs[starts]))
    return 0.5 * jnp.mean((goal - (q * jax.nn.one_hot(action[starts], 2)).sum(1)) ** 2)


def adam(params: list, grads: list, averages: tuple, count: jax.Array) -> tuple:
    shrink = jnp.minimum(1, 10 / (jnp.sqrt(sum((g * g).sum() for g in leaves(grads))) + 1e-6))
    first = tree_map(lambda m, g: 0.9 * m + 0.1 * shrink * g, averages[0], grads)
    second = tree_map(lambda v, g: 0.999 * v + 0.001 * (shrink * g) ** 2, averages[1], grads)
    size = 1e-3 * jnp.sqrt(1 - 0.999**count) / (1 - 0.9**count)
    return tree_map(lambda w, m, v: w - size * m / (jnp.sqrt(v) + 1e-8), params, first, second), (
        first,
        second,
    )


def steps_per_second(steps: int, seeds: int = 1) -> float:
    """``steps`` fit in the buffer."""
    env, env_params = gymnax.make("CartPole-v1")

    def act(params: list, carry: tuple, inputs: tuple) -> tuple:
        (env_state, obs, ring, moments, discounted), (time, key, explore, random_action) = carry, inputs
        action = jnp.where(explore, random_action, q_values(params, standardised(moments[0], obs)).argmax())
        next_obs, env_state, reward, terminated, truncated, _ = env.step(key, env_state, action, env_params)
        done = 1.0 * (terminated | truncated)
        ring = tree_map(lambda held, new: held.at[time].set(new), ring, (obs, action, reward, done))
        discounted = GAMMA * discounted * (1 - done) + reward
        moments = observe(moments[0], next_obs)[0], observe(moments[1], discounted)[0]
        return env_state, next_obs, ring, moments, discounted

    def cycle(carry: tuple, inputs: tuple) -> tuple:
        (params, target, averages, world), (acts, draws) = carry, inputs
        for index in range(UPDATE_EVERY):
            world = act(params, world, tree_map(lambda each, index=index: each[index], acts))
        time = acts[0][-1] + 1
        starts = (draws * jnp.maximum(time - N, 1)).astype(int)
        error, grads = jax.value_and_grad(loss)(params, target, world[2], starts, world[3])
        params, averages = adam(params, grads, averages, time / UPDATE_EVERY)
        target = tree_map(lambda w, held: jnp.where(time % TARGET_EVERY == 0, w, held), params, target)
        return (params, target, averages, world), error

    def run(key: jax.Array) -> tuple:
        obs, env_state = env.reset(key, env_params)
        params = first_weights(key, obs, 64, 2)
        zeros = tree_map(jnp.zeros_like, params)
        ring = (jnp.zeros((CAPACITY, 4)), jnp.zeros(CAPACITY, int), jnp.zeros(CAPACITY), jnp.zeros(CAPACITY))
        moments = tuple((0.0, jnp.zeros(shape), jnp.ones(shape)) for shape in (obs.shape, ()))
        acts = (jnp.arange(steps), *exploration(key, steps, 2, 0.2))
        acts = tree_map(lambda each: each.reshape(-1, UPDATE_EVERY), acts)
        draws = jax.random.uniform(key, (steps // UPDATE_EVERY, BATCH))
        start = (params, params, (zeros, zeros), (env_state, obs, ring, moments, 0.0))
        return jax.lax.scan(cycle, start, (acts, draws))

    return timed(run, steps, seeds)
