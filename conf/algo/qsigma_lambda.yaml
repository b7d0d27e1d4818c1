# @package _global_
defaults:
  - override /agent: streaming
  - override /optimizer: normalized

algo: qsigma_lambda
method: q_sigma
