# @package _global_
net: {kind: auto}
