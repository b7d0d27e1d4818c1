# @package _global_
optimizer: {name: streamx, beta: 0.99995}
lr: 3e-4
actor_lr: 1e-4
