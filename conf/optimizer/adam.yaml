# @package _global_
optimizer: {name: adam}
lr: 1e-3
