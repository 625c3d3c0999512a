# Your own fields: add --data.path FILE. Scaling, spectrum, band and network come from the data.
data:
  class_path: fdm.data.Fields
trainer:
  default_root_dir: runs/fields
  max_steps: 2000
