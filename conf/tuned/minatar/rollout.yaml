# @package _global_
steps: 5_000_000
gamma: 0.995
lam: 0.55
lr: 7e-4
epsilon: {end: 0.001, fraction: 0.1}
normalize: {observations: false, rewards: false}
