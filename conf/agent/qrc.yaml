# @package _global_
agent: qrc
steps: 200_000
lam: 0.95
epsilon: {end: 0.1}
max_grad_norm: null
