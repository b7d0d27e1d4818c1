# @package _global_
optimizer: {name: td_lambda}
lr: 3e-4
