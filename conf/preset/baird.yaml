# @package _global_
preset: baird
env: torchtrace/Baird-v0
net: {bias: false, start: [1, 1, 1, 1, 1, 1, 10, 1]}
behaviour_probs: [0.857142857142857, 0.142857142857143]
target_probs: [0, 1]
lam: 0
lr: 0.005
lr_final: 1
evaluation: {times: 50}
