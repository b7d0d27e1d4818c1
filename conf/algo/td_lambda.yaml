# @package _global_
defaults:
  - override /agent: prediction
  - override /optimizer: normalized
  - override /net: linear

algo: td_lambda
method: td_lambda
