# One Slurm array task for each job, requeued if it is pre-empted or times out. Needs hydra-submitit-launcher.
defaults:
  - submitit_slurm

cpus_per_task: 1
mem_gb: 4
timeout_min: 240
signal_delay_s: 120
max_num_timeout: 100
