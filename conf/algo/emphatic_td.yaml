# @package _global_
defaults:
  - override /agent: prediction
  - override /optimizer: sgd
  - override /net: linear

algo: emphatic_td
method: emphatic_td
