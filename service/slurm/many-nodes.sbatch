#!/bin/bash
#SBATCH --job-name=train
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=8
#SBATCH --time=04:00:00

# sbatch --gpus-per-node=8 --cpus-per-task=8 many-nodes.sbatch train.py --lr 0.1
# Afterwards: sysmon summary runs/JOB
MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -1)
export MASTER_ADDR MASTER_PORT=$((20000 + SLURM_JOB_ID % 10000))

# One task per rank, as Lightning expects. For torchrun, request one task per node, and replace python with
#   torchrun --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node gpu --rdzv-backend c10d \
#       --rdzv-endpoint "$MASTER_ADDR:$MASTER_PORT" --rdzv-id "$SLURM_JOB_ID"
# In Slurm 22.05 and 23.02, srun doesn't inherit --cpus-per-task from sbatch.
exec srun ${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"} \
    sysmon run -o "runs/$SLURM_JOB_ID/{host}.json" -- python "$@"
