# @package _global_
optimizer: {name: sgd}
lr: 1e-2
