# @package _global_
n: 8
lr: 2e-3
# Values that start too high and fall slowly explore better here than random actions do.
target_every: 200
epsilon: {start: 0.1, end: 0.01}
