defaults:
  - gpu

devices: auto
strategy: per_sample
