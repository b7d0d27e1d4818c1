# @package _global_
n: 8
lr: 1e-3
target_every: 200
epsilon: {start: 0.1, end: 0.01}
net: {hidden: [128, 128]}
