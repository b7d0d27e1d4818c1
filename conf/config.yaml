# Later entries win, and the command line wins over all. docs/configuration.md explains each key.
defaults:
  - _self_
  - agent: replay
  - optimizer: adam
  - net: auto
  - algo: qsigma
  - optional step_size: ${optimizer}_${net}
  - optional critic_step_size: ${optimizer}_${agent}
  - preset: none
  - optional tuned: ${preset}/${agent}
  - override hydra/sweeper: torchtrace
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

algo: ???
agent: ???
method: ???
preset: null

env: CartPole-v1
env_kwargs: {}
wrappers: []
steps: 50_000
seed: 0
num_envs: 1
vectorization: sync
device: cpu
threads: 1
compile: auto

gamma: 0.99
n: 4
lam: 1.0
sigma: 0.5
sigma_final: null
form: control_variate
rho_max: 2.0
trace: accumulating
importance_sampling: false
online: false
max_episode_length: 10_000

epsilon: {start: 1.0, end: 0.2, fraction: 0.2}
target_policy: behaviour
target_epsilon: 0.05
temperature: 1.0
behaviour_probs: null
target_probs: null

optimizer: {}
lr: ???
actor_lr: null
entropy: 0.01
lr_final: 0.0
max_grad_norm: 10.0
net:
  kind: auto
  _target_: null
  hidden: null
  layer_norm: true
  sparsity: 0.0
  tilings: 8
  tiles: 8
  low: null
  high: null
normalize: {observations: true, rewards: true}

batch_size: 64
update_every: 2
buffer_size: 100_000
learning_starts: 1000
target_every: 25
target_tau: 1.0
double_q: false
prioritized: false
priority_exponent: 0.6
weight_exponent: 0.4
buffer_device: cpu

out: null
resume: null
log_every: 1000
checkpoint_every: 100_000
evaluation: {episodes: 20, times: 5, max_steps: 10_000}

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
  help:
    template: |
      Train an agent. Options are KEY=VALUE:

        torchtrace-train algo=qsigma n=4 env=CartPole-v1 steps=5e4
        torchtrace-train -m algo=sarsa,qsigma n=1,4 'seed=range(5)' out=runs/study
        torchtrace-train resume=RUN

      algo: qsigma, sarsa, expected_sarsa, tree_backup, retrace, peng, dqn (replay);
        sarsa_lambda, q_lambda, tree_backup_lambda, qsigma_lambda, actor_critic (traces);
        td_lambda, nstep_td, lambda_return (prediction)

      The options, as this command would set them (docs/configuration.md explains each):

      $CONFIG
