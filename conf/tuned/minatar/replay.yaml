# @package _global_
steps: 2_500_000
num_envs: 32
gamma: 0.995
n: 3
lr: 7e-4
batch_size: 128
update_every: 24
buffer_size: 30_000
learning_starts: 5000
target_every: 512
epsilon: {start: 0.3, end: 0.002, fraction: 0.3}
net: {pixel_norm: true}
normalize: {observations: false, rewards: false}
