# @package _global_
defaults:
  - override /agent: actor_critic
  - override /optimizer: intentional

algo: actor_critic
method: actor_critic
