# Later entries win. Each applies only to the runs that use it, over the default of its part.
defaults:
  - _self_
  - agent: replay
  - optimizer: adam
  - net: auto
  - algo: qsigma
  - optional agent_step_size: ${optimizer}_${agent}
  - optional step_size: ${optimizer}_${net}
  - optional paired: ${agent}_${net}
  - preset: none
  - optional tuned: ${preset}/${agent}
  - optional tuned/step_size: ${preset}_${agent}_${optimizer}
  - override hydra/sweeper: torchtrace
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

# The run writes its own folder.
hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: runs
    subdir: .
  job:
    name: train
