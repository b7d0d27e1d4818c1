# @package _global_
defaults:
  - override /agent: qrc
  - override /optimizer: sgd

algo: qrc_lambda
