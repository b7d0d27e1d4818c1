# @package _global_
steps: 5_000_000
gamma: 0.997
horizon_growth: 4
lam: 0.7
lr: 1e-3
epsilon: {end: 0.002, fraction: 0.1}
net: {pixel_norm: true}
normalize: {observations: false, rewards: false}
