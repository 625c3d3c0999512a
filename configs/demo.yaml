# MNIST-SDF from the 5,000 digits that come with fdm. A few minutes on a laptop.
data:
  class_path: fdm.data.MnistSdf
  init_args:
    excerpt: true
model:
  band: [32, 32]
trainer:
  default_root_dir: runs/demo
  max_steps: 3000
  val_check_interval: 200
