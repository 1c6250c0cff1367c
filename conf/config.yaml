defaults:
  - _self_
  - data: digits
  - model: digits_cnn
  - privacy: dp_sgd
  - trainer: default
  - logger: wandb
  - experiment: null
  - override hydra/job_logging: none

# Seeds the initial weights. A private run's draws and noise never come from it: see LIGHTNING_PERSAMPLE_SEED.
seed: 0
# A checkpoint, or the folder of an earlier run, to go on from.
resume: null
# The logged value that the figures draw and that a sweeper optimizes.
metric: val/accuracy

callbacks:
  checkpoint:
    _target_: lightning.pytorch.callbacks.ModelCheckpoint
    dirpath: ${hydra:runtime.output_dir}/checkpoints
    filename: last
    enable_version_counter: false
    save_on_train_epoch_end: true

hydra:
  job:
    name: lightning-persample
  # With microseconds, so that commands started together do not share a folder.
  run:
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S-%f}
  sweep:
    dir: multirun/${now:%Y-%m-%d}/${now:%H-%M-%S-%f}
  callbacks:
    sweep:
      _target_: lightning_persample.cli._start.ClaimFolder
  help:
    app_name: lightning-persample
    header: |
      ${hydra.help.app_name} trains a LightningModule with differential privacy, by default on handwritten digits.
      Choose with group=option, change a value with key=value, and sweep with -m key=a,b.
      ${hydra.help.app_name} plan finds the noise before a run, and report PATH prints the page to sign after it.
      ${hydra.help.app_name} budget makes one budget for all the runs of a study.
