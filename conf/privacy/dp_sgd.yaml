_target_: lightning_persample.DifferentialPrivacy
# Give one of these two, and set the other to null.
target_epsilon: 3.0
noise_multiplier: null
delta: 1.0e-5
# Or draw on a study's budget: the path of its file, and this run's shares. They take the place of the three above.
budget: null
share: null
validation_share: null # or public, if the validation data is
max_grad_norm: 1.0
clipping: flat # or per_layer, automatic, adaptive
# To protect a person with several rows: the key or position of the id in an item, or a _target_ that gives the ids.
group_by: null
unit: null # what the report calls it, such as patient
expected_batch_size: null
total_steps: null
bands: 1 # or more, or auto, for noise that partly cancels between steps
statistics: private # or exact, "off"
secure_noise: true
micro_batch_size: null
method: auto # or graph, loop
compile: null # true compiles the recorded step; null follows the model
