# @package _global_
preset: atari
env: ALE/Pong-v5
# Sticky actions take the place of random starts. The emulator skips no frames, because the preprocessing does.
env_kwargs: {frameskip: 1}
wrappers:
  - {_target_: gymnasium.wrappers.AtariPreprocessing, noop_max: 0}
  - {_target_: gymnasium.wrappers.FrameStackObservation, stack_size: 4}
  - {_target_: gymnasium.wrappers.ClipReward, min_reward: -1, max_reward: 1}
steps: 10_000_000
net: {hidden: [512]}
log_every: 10_000
checkpoint_every: 500_000
evaluation: {max_steps: 27_000}
