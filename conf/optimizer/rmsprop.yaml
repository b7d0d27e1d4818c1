# @package _global_
optimizer: {name: rmsprop}
lr: 3e-4
