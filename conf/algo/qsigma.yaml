# @package _global_
algo: qsigma
method: q_sigma
