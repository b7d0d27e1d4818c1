# @package _global_
agent: streaming
