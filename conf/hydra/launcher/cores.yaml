# One job on each of this machine's cores. Needs hydra-joblib-launcher.
defaults:
  - joblib

n_jobs: -1
batch_size: 1
