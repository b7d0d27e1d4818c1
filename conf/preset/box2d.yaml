# @package _global_
preset: box2d
env: LunarLander-v3
steps: 200_000
net: {hidden: [128, 128]}
