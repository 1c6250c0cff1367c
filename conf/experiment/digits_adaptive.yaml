# @package _global_
# The clipping bound follows the median of the noisy norm histogram.
privacy:
  clipping: adaptive
model:
  lr: 0.3
