# @package _global_
optimizer: {name: normalized, beta: 0.999}
lr: 0.2
actor_lr: 0.05
