# @package _global_
preset: mountaincar
env: MountainCar-v0
steps: 60_000
