# @package _global_
lr: 1e-3
batch_size: 32
update_every: 4
learning_starts: 5000
target_every: 1000
epsilon: {end: 0.05}
normalize: {observations: false}
