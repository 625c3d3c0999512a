# The paper's process and U-shaped operator on the demo's digits, shrunk to the demo's time.
data:
  class_path: fdm.data.MnistSdf
  init_args:
    excerpt: true
model:
  gamma: 0.05
  schedule: {kind: cosine}
  band: [32, 32]
  network: fdm.networks.UNO
  network_args: {widths: [16, 32, 32], modes: 8, blocks: 1}
  optimizer: adam
  learning_rate: 0.01
  times: uniform
  bf16: false
trainer:
  default_root_dir: runs/paper/mnist-small
  max_steps: 1400
  val_check_interval: 200
