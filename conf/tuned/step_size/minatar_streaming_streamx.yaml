# @package _global_
lr: 5e-3
