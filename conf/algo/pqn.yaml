# @package _global_
defaults:
  - override /agent: rollout

algo: pqn
method: peng
