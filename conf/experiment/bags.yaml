# @package _global_
# Attention pooling finds whether a bag of handwritten digits holds a nine. Bags differ in size, and none is padded.
defaults:
  - override /data: digit_bags
  - override /model: bag_attention

trainer:
  strategy: per_sample
  max_epochs: 10
