# Table 1, HND: noising-denoising in Hilbert space.
data:
  class_path: fdm.data.Mixture
  init_args: {batch_size: 128, size: 20000}
model:
  gamma: 0.0
  covariance: {kind: matern}
  schedule: {kind: constant}
  center: false
  network: fdm.networks.MLP
  optimizer: adam
  times: uniform
  bf16: false
sampler: {integrator: euler, spacing: uniform, steps: 250, start: reference, langevin: 0}
saving: {patience: 0}
trainer:
  default_root_dir: runs/paper/mixture-hnd
  max_steps: 6000
  val_check_interval: 1000
