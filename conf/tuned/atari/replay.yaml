# @package _global_
lr: 1e-4
batch_size: 32
update_every: 4
buffer_size: 1_000_000
learning_starts: 20_000
target_every: 8000
epsilon: {end: 0.01, fraction: 0.1}
normalize: {observations: false, rewards: false}
