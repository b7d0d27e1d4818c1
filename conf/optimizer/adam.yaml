# @package _global_
optimizer: {name: adam}
lr: 3e-3
