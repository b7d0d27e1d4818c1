# @package _global_
net: {kind: mlp}
