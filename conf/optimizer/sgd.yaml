# @package _global_
optimizer: {name: sgd, momentum: 0}
lr: 1e-2
