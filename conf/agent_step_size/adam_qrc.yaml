# @package _global_
lr: 1e-3
