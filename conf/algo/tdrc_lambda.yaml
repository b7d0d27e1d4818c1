# @package _global_
defaults:
  - override /agent: prediction
  - override /optimizer: sgd
  - override /net: linear

algo: tdrc_lambda
method: tdrc_lambda
