# @package _global_
defaults:
  - override /agent: streaming
  - override /optimizer: normalized

algo: tree_backup_lambda
method: tree_backup
