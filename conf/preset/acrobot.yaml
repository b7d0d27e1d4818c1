# @package _global_
preset: acrobot
env: Acrobot-v1
