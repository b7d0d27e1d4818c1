# @package _global_
batch_size: 16
update_every: 4
