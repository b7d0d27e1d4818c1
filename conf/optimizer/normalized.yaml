# @package _global_
optimizer: {name: normalized}
