# @package _global_
steps: 5_000_000
gamma: 0.996
lam: 0.7
lr: 1.5e-3
epsilon: {end: 0.001, fraction: 0.1}
normalize: {observations: false, rewards: false}
