# @package _global_
optimizer: {name: streamx}
