# @package _global_
agent: prediction
env: torchtrace/RandomWalk-v0
steps: 20_000
lam: 0.8
lr_final: 0.0
