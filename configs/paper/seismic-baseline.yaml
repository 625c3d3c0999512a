# The noising-denoising baseline of Baldassari et al.: time as an input channel, no Langevin, and
# the clock of 500 levels with beta from 1e-4 to 0.02.
data:
  class_path: fdm.data.Seismic
model:
  gamma: 0.0
  covariance: {kind: white}
  schedule: {beta: 0.05, slope: 9.95}
  linear: false
  network: fdm.networks.FNO
  network_args: {film: false}
  optimizer: adam
  times: uniform
  bf16: false
sampler: {integrator: exponential, spacing: uniform, steps: 500, start: reference, langevin: 0}
preview: {num: 4}
trainer:
  default_root_dir: runs/paper/seismic-baseline
  max_steps: 50000
  val_check_interval: 200
