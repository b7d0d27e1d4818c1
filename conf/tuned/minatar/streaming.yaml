# @package _global_
net: {sparsity: 0.9}
# Standardising would magnify the cells that are rarely lit.
normalize: {observations: false}
