# @package _global_
optimizer: {name: intentional, beta: 0.999}
lr: 0.25
actor_lr: 0.05
