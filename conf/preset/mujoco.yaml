# @package _global_
defaults:
  - override /optimizer: intentional

preset: mujoco
env: Hopper-v5
steps: 2_000_000
net: {hidden: [128, 128]}
log_every: 10_000
