# @package _global_
net: {kind: conv}
