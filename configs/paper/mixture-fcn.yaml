# Table 1, FCN: forced, constant noise. speed = 1 / c_1 is the paper's unscaled gamma = 1.
data:
  class_path: fdm.data.Mixture
  init_args: {batch_size: 128, size: 20000}
model:
  gamma: 1.0
  covariance: {kind: matern}
  schedule: {kind: constant, speed: 8012}
  center: false
  network: fdm.networks.MLP
  optimizer: adam
  times: uniform
  bf16: false
sampler: {integrator: euler, spacing: uniform, steps: 250, start: reference, langevin: 50}
saving: {patience: 0}
trainer:
  default_root_dir: runs/paper/mixture-fcn
  max_steps: 6000
  val_check_interval: 1000
