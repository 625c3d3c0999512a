# The paper's seismic model: an FNO with FiLM, white noise, and 500 Euler steps after Langevin.
data:
  class_path: fdm.data.Seismic
model:
  gamma: 0.0
  covariance: {kind: white}
  linear: false
  network: fdm.networks.FNO
  optimizer: adam
  times: uniform
  bf16: false
sampler: {integrator: euler, spacing: uniform, steps: 500, start: reference, langevin: 50}
preview: {num: 4}
trainer:
  default_root_dir: runs/paper/seismic
  max_steps: 50000
  val_check_interval: 200
