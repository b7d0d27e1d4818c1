# @package _global_
preset: minatar
env: MinAtar/Breakout-v1
steps: 1_000_000
net: {hidden: [128]}
log_every: 5000
