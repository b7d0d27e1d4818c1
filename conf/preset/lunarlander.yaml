# @package _global_
preset: lunarlander
env: LunarLander-v3
