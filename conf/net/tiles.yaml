# @package _global_
net: {kind: tiles}
# As in the book: raw observations and rewards, and no clipping.
normalize: {observations: false, rewards: false}
max_grad_norm: null
