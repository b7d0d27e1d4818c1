# @package _global_
steps: 2_500_000
gamma: 0.985
lam: 0.5
epsilon: {start: 0.2, end: 0.002, fraction: 0.7}
net: {sparsity: 0.9}
normalize: {observations: false}
