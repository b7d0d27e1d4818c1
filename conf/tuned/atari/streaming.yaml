# @package _global_
net: {hidden: [256]}
