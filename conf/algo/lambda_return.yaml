# @package _global_
defaults:
  - override /agent: prediction
  - override /optimizer: normalized
  - override /net: linear

algo: lambda_return
method: lambda_return
