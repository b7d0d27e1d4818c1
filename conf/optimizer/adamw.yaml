# @package _global_
optimizer: {name: adamw, weight_decay: 0.01}
lr: 3e-3
