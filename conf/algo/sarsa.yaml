# @package _global_
algo: sarsa
method: sarsa
