# @package _global_
algo: dqn
method: peng
n: 1
