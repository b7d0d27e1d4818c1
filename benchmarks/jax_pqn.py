"""PQN as one jitted ``lax.scan`` over gymnax's MinAtar Breakout, in float32: a peer."""

import gymnax
import jax
import jax.numpy as jnp
from jax.tree import map as tree_map

from benchmarks.jax_dqn import adam
from benchmarks.jax_streaming import GAMMA, first_weights, timed
from benchmarks.jax_streaming import q_values as of_one
from benchmarks.plain_pqn import BATCH, ENVS, EPOCHS, LAM, ROLLOUT

q_values = jax.vmap(of_one, (None, 0))


def loss(params: list, obs: jax.Array, action: jax.Array, goal: jax.Array) -> jax.Array:
    return 0.5 * jnp.mean((goal - (q_values(params, obs) * jax.nn.one_hot(action, 3)).sum(1)) ** 2)


def back_up(later: tuple, step: tuple) -> tuple:
    (target, next_best), (best, reward, done) = later, step
    target = reward + GAMMA * (1 - done) * ((1 - LAM) * next_best + LAM * target)
    return (target, best), target


def steps_per_second(steps: int) -> float:
    env, env_params = gymnax.make("Breakout-MinAtar")

    def cycle(carry: tuple, key: jax.Array) -> tuple:
        def act(world: tuple, key: jax.Array) -> tuple:
            (obs, env_state), (draw, pick, move) = world, jax.random.split(key, 3)
            q, explores = q_values(params, obs), jax.random.uniform(draw, (ENVS,)) < 0.1
            action = jnp.where(explores, jax.random.randint(pick, (ENVS,), 0, 3), q.argmax(1))
            step = jax.vmap(env.step, (0, 0, 0, None))
            *world, reward, terminated, truncated, _ = step(
                jax.random.split(move, ENVS), env_state, action, env_params
            )
            return tuple(world), (obs, action, q.max(1), reward, terminated | truncated)

        def fit(learned: tuple, rows: jax.Array) -> tuple:
            params, averages, count = learned
            grads = jax.grad(loss)(params, *(column[rows] for column in data))
            return (*adam(params, grads, averages, count + 1), count + 1), None

        (learned, world), params = carry, carry[0][0]
        world, (obs, action, *rest) = jax.lax.scan(act, world, jax.random.split(key, ROLLOUT))
        last = q_values(params, world[0]).max(1)
        targets = jax.lax.scan(back_up, (last, last), tuple(rest), reverse=True)[1]
        data = [column.reshape(-1, *column.shape[2:]) for column in (obs, action, targets)]
        order = jax.vmap(lambda key: jax.random.permutation(key, ENVS * ROLLOUT))(
            jax.random.split(key, EPOCHS)
        )
        return (jax.lax.scan(fit, learned, order.reshape(-1, BATCH))[0], world), None

    def run(key: jax.Array) -> tuple:
        world = jax.vmap(env.reset, (0, None))(jax.random.split(key, ENVS), env_params)
        params = first_weights(key, world[0][0], 128, 3)
        zeros = tree_map(jnp.zeros_like, params)
        keys = jax.random.split(key, steps // (ENVS * ROLLOUT))
        return jax.lax.scan(cycle, ((params, (zeros, zeros), 0.0), world), keys)

    return timed(run, steps, 1)
