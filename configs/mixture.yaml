# The two-component Gaussian mixture of the paper's section 7.1, with D = 500.
data:
  class_path: fdm.data.Mixture
  init_args:
    batch_size: 256
model:
  gamma: 0.0
  covariance:
    kind: matern
  band: [500]
  bf16: false
  network: fdm.networks.MLP
preview:
  num: 500
trainer:
  default_root_dir: runs/mixture
  max_steps: 6000
  val_check_interval: 500
