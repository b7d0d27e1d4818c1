# @package _global_
algo: tree_backup
method: tree_backup
