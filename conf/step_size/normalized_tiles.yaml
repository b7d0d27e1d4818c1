# @package _global_
lr: 0.3
lam: 0.9
