# @package _global_
agent: streaming
lam: 0.8
lr_final: 1.0
net: {sparsity: 0.9}
epsilon: {end: 0.01}
