#!/bin/bash
# Profiles and tunes a script on several nodes. From a shell where `autotune` is on the PATH:
#
#     sbatch --gpus-per-node 8 --cpus-per-task 64 examples/slurm.sbatch examples/transformer.py
#
#SBATCH --job-name autotune
#SBATCH --nodes 2
#SBATCH --ntasks-per-node 1
#SBATCH --time 1:00:00
set -euo pipefail

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
launch=(
    --nnodes "$SLURM_NNODES"
    --nproc-per-node "${SLURM_GPUS_ON_NODE:-1}"
    --rdzv-backend c10d
    --rdzv-endpoint "$first_node:29400"
)
results=autotune-runs/slurm-$SLURM_JOB_ID
# Some versions of srun do not inherit this from sbatch, which leaves loader workers one core.
export SRUN_CPUS_PER_TASK=${SLURM_CPUS_PER_TASK:-1}

# One way: autotune runs once, around the command that you already use.
autotune profile --output "$results/profile" -- srun torchrun "${launch[@]}" "$@"

# The other: autotune takes torchrun's place on each node. All trials then share one job step.
srun autotune search --output "$results/search" "${launch[@]}" "$@"

# Either way, this is the real run:
#     srun autotune run --config "$results/search/recommended.yaml" "${launch[@]}" "$@"
