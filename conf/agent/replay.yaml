# @package _global_
agent: replay
