# MNIST-SDF as published: the U-shaped operator of 258M weights, for 500,000 steps.
data:
  class_path: fdm.data.MnistSdf
  init_args:
    resolution: 64
model:
  gamma: 0.05
  schedule: {kind: cosine}
  band: [64, 64]
  network: fdm.networks.UNO
  optimizer: adam
  learning_rate: 1.0e-4
  decay: false
  times: uniform
  bf16: false
sampler: {integrator: euler, spacing: uniform, steps: 250, start: reference, langevin: 50}
saving: {patience: 0}
trainer:
  default_root_dir: runs/paper/mnist
  max_steps: 500000
  val_check_interval: 5000
