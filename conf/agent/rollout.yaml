# @package _global_
agent: rollout
num_envs: 32
steps: 500_000
