# The two-component Gaussian mixture of the paper's section 7.1, with D = 500.
data:
  class_path: fdm.data.Mixture
  init_args:
    batch_size: 128
model:
  gamma: 0.0
  covariance: {kind: matern}
  network: fdm.networks.MLP
  optimizer: adam
  bf16: false
sampler:
  steps: 64
preview:
  num: 200
saving:
  patience: 0  # the loss is mostly noise that no network can remove
trainer:
  default_root_dir: runs/mixture
  max_steps: 6000
  val_check_interval: 1000
