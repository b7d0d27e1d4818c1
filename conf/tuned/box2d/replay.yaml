# @package _global_
lr: 1e-3
target_every: 250
epsilon: {end: 0.05}
