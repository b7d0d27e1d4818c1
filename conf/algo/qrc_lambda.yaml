# @package _global_
defaults:
  - override /agent: qrc

algo: qrc_lambda
