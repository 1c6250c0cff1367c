# @package _global_
# No privacy: see the per-sample gradient norms before choosing a bound.
defaults:
  - override /privacy: observer

data:
  batch_size: 64
model:
  lr: 0.2
trainer:
  max_epochs: 10
