# Reflectivity given a migrated image: add --data.path PAIRS.h5, from `fdm simulate`.
data:
  class_path: fdm.data.Seismic
trainer:
  default_root_dir: runs/seismic
  max_steps: 3000
  val_check_interval: 200
