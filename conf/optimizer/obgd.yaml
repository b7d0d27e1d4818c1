# @package _global_
optimizer: {name: obgd, kappa: 2.0}
lr: 1.0
