#!/usr/bin/env bash
# usage: sbatch experiments/slurm.sbatch --config v2depth_kitti --data kitti:PREPARED --workdir W --config.batch_size=16
# Under Slurm JAX gives each task one GPU, so there is a task per GPU. The batch must divide among all of them.
#SBATCH --job-name=depthjax
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=24:00:00
# SIGTERM two minutes before the limit makes the run save and exit. Submitting it again resumes it.
#SBATCH --signal=TERM@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail
srun --kill-on-bad-exit depthjax train --distributed "$@"
