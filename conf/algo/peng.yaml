# @package _global_
algo: peng
method: peng
lam: 0.8
