# @package _global_
algo: expected_sarsa
method: expected_sarsa
