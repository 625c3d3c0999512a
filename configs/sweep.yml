# For W&B, not for --config: wandb sweep configs/sweep.yml, then wandb agent ID on each machine.
# Each trial trains in runs/sweep/ID_OF_THE_TRIAL.
project: fdm
method: grid
metric: {name: sample/sliced_wasserstein, goal: minimize}  # losses compare only at one gamma
parameters:
  model.gamma: {values: [0.5, 1.0]}
  model.learning_rate: {values: [0.001, 0.003, 0.01]}
  model.network_args.width: {values: [24, 32]}
command:
  - ${env}
  - fdm
  - fit
  - --config=configs/demo.yaml
  - --preview.num=1000
  - --trainer.default_root_dir=runs/sweep
  - ${args}
