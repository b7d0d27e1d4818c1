_target_: hydra_plugins.torchtrace_sweeper.TorchtraceSweeper
max_batch_size: null
params: null
