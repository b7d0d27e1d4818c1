# @package _global_
agent: actor_critic
steps: 300_000
net: {sparsity: 0.9}
