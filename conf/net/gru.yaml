# @package _global_
net: {kind: gru}
