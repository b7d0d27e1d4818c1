# @package _global_
lr: 3e-4
