# @package _global_
defaults:
  - override /agent: streaming
  - override /optimizer: normalized

algo: sarsa_lambda
method: sarsa
