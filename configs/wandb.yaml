# An overlay: fdm fit --config configs/mnist.yaml --config configs/wandb.yaml
wandb:
  project: fdm
  offline: false  # true on nodes without internet; send it later with `wandb sync`
