defaults:
  - default

devices: 2
strategy: per_sample
