# @package _global_
agent: streaming
lam: 0.8
epsilon: {end: 0.01}
