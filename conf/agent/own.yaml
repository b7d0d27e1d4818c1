# @package _global_
# Stands for a class of the user's, which has its own defaults.
