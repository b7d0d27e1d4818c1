# @package _global_
optimizer: {name: obgd}
