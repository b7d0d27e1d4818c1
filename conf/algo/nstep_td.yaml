# @package _global_
defaults:
  - override /agent: prediction
  - override /optimizer: normalized
  - override /net: linear

algo: nstep_td
method: n_step_return
