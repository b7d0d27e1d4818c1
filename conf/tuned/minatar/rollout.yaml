# @package _global_
steps: 5_000_000
lr: 1.5e-3
epsilon: {end: 0.005, fraction: 0.1}
normalize: {observations: false, rewards: false}
