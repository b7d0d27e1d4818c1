# @package _global_
net: {hidden: [256], sparsity: 0.9}
