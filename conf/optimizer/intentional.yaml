# @package _global_
optimizer: {name: intentional}
