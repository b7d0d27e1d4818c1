# @package _global_
net: {kind: rtu}
