# @package _global_
defaults:
  - override /agent: streaming
  - override /optimizer: normalized

algo: q_lambda
method: watkins
