# @package _global_
optimizer: {name: adamw}
lr: 3e-3
