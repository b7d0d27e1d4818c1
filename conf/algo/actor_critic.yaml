# @package _global_
defaults:
  - override /agent: actor_critic
  - override /optimizer: obgd

algo: actor_critic
method: actor_critic
