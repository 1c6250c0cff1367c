_target_: lightning.pytorch.loggers.WandbLogger
offline: true
project: lightning-persample
entity: null
name: null # in a sweep, the job's number
group: null # in a sweep, the sweep's folder
save_dir: ${hydra:runtime.output_dir}
resume: null
settings:
  # System metrics and the console show timing and warnings, which epsilon does not cover.
  x_disable_stats: true
  x_disable_meta: true
  console: "off"
  disable_git: true
  quiet: true
  finish_timeout: 120 # seconds to wait for a server that is down; the data stays on disk
