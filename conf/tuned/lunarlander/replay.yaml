# @package _global_
lr: 1e-3
update_every: 1
buffer_size: 15_000
target_every: 300
epsilon: {end: 0.02}
