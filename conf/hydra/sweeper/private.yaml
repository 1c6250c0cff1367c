# Runs a secret number of trials with random settings, and releases only the best.
_target_: hydra_plugins.lightning_persample.PrivateSweeper
mean_trials: 10
direction: null # maximize or minimize; by default from the metric's name, where that is clear
params: null # the search space, as key: 'interval(0.1, 2)'. Overrides on the command line add to it
