# @package _global_
preset: null
