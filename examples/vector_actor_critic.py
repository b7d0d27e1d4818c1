"""An actor-critic on a vector env: shared weights, and a trace for each environment."""

import gymnasium as gym
import torch
from torch import nn

from torchtrace import ObGD, per_stream_grads

ENVS = 8


def network(outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(4, 32), nn.LayerNorm(32), nn.ReLU(), nn.Linear(32, outputs))


def main(steps: int = 2000) -> float:
    """Returns the mean return of the last 10 episodes."""
    envs = gym.wrappers.vector.RecordEpisodeStatistics(gym.make_vec("CartPole-v1", ENVS), buffer_length=10)
    actor, critic = network(2), network(1)
    actor_optimizer = ObGD(actor.parameters(), kappa=3, streams=ENVS)
    critic_optimizer = ObGD(critic.parameters(), streams=ENVS)
    obs, done = torch.tensor(envs.reset(seed=0)[0]), torch.zeros(ENVS, dtype=torch.bool)
    for _ in range(steps):
        action = torch.distributions.Categorical(logits=actor(obs)).sample()
        next_obs, reward, terminated, truncated = map(torch.tensor, envs.step(action.numpy())[:4])
        # The step after an episode's end only resets that environment, so it must teach nothing.
        active, done = ~done, terminated | truncated

        value, critic_grads = per_stream_grads(critic, lambda net, x: net(x), obs)
        _, actor_grads = per_stream_grads(actor, lambda net, x, a: net(x).log_softmax(-1)[a], obs, action)
        td_error = reward + 0.99 * critic(next_obs)[:, 0] * ~terminated - value
        critic_optimizer.step(td_error=td_error, done=done, active=active, grads=critic_grads)
        actor_optimizer.step(td_error=td_error, done=done, active=active, grads=actor_grads)
        obs = next_obs
    return sum(envs.return_queue) / len(envs.return_queue)


if __name__ == "__main__":
    print(f"recent return: {main():.0f}")
