# MNIST-SDF, all 60,000 digits. Sized for one GPU; on a CPU, lower trainer.max_steps.
data:
  class_path: fdm.data.MnistSdf
  init_args:
    batch_size: 256
model:
  band: [32, 32]
  network_args: {width: 64, blocks: 2}
trainer:
  default_root_dir: runs/mnist
  max_steps: 15000
  val_check_interval: 500
