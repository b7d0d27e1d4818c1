# @package _global_
agent: qrc
steps: 200_000
