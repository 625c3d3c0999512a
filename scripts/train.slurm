#!/bin/bash
# sbatch scripts/train.slurm --config configs/mnist.yaml --data.root /path/to/mnist
#SBATCH --job-name=fdm
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -u

# --wait ends the other ranks if one fails, where NCCL would leave them waiting.
srun --wait=60 "${FDM:-.venv/bin/fdm}" fit "$@" \
    --trainer.devices "$SLURM_NTASKS_PER_NODE" --trainer.num_nodes "$SLURM_JOB_NUM_NODES"
status=$?

# 75: the warning before the time limit arrived, and the run is saved. After a pre-emption SLURM
# requeues the job itself, and scancel ends this script before it gets here.
if [ "$status" -eq 75 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
