# @package _global_
lr: 0.04
lam: 0.9
