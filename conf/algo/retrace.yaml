# @package _global_
algo: retrace
method: retrace
