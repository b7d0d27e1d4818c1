# @package _global_
agent: prediction
env: torchtrace/RandomWalk-v0
steps: 20_000
