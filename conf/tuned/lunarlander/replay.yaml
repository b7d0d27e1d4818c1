# @package _global_
n: 8
gamma: 0.985
lr: 2e-3
# Larger batches more often settle for hovering.
batch_size: 24
update_every: 1
buffer_size: 15_000
target_every: 300
epsilon: {end: 0.02, fraction: 0.1}
