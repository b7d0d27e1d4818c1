algo: q_lambda
agent: streaming
method: watkins
preset: null
env: tests.tasks:Corridor-v0
env_kwargs:
  actions: 1
  length: 7
wrappers: []
steps: 40
seed: 0
num_envs: 2
vectorization: sync
device: cpu
threads: 1
compile: auto
gamma: 0.99
n: 4
lam: 0.8
sigma: 0.5
sigma_final: null
form: control_variate
rho_max: 2.0
trace: accumulating
importance_sampling: false
online: false
max_episode_length: 10000
epsilon:
  start: 1.0
  end: 0.01
  fraction: 0.2
target_policy: behaviour
target_epsilon: 0.05
temperature: 1.0
behaviour_probs: null
target_probs: null
optimizer:
  name: intentional
  beta: 0.999
lr: 0.25
actor_lr: 0.05
entropy: 0.01
lr_final: 0.0
max_grad_norm: 10.0
net:
  kind: auto
  _target_: null
  hidden:
  - 4
  layer_norm: true
  sparsity: 0.0
  tilings: 8
  tiles: 8
  low: null
  high: null
normalize:
  observations: true
  rewards: true
batch_size: 64
update_every: 2
buffer_size: 100000
learning_starts: 1000
target_every: 25
target_tau: 1.0
double_q: false
prioritized: false
priority_exponent: 0.6
weight_exponent: 0.4
buffer_device: cpu
out: runs/streams
log_every: 10
checkpoint_every: 25
evaluation:
  episodes: 2
  times: 1
  max_steps: 10000
