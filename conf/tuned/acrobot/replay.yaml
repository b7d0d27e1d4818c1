# @package _global_
n: 8
lr: 4e-3
target_every: 200
epsilon: {start: 0.1, end: 0.01}
