#!/bin/bash
#SBATCH --job-name=train
#SBATCH --nodes=1
#SBATCH --time=04:00:00

# sbatch --gpus=1 --cpus-per-task=8 one-node.sbatch train.py --lr 0.1
# With exec, Slurm waits for sysmon and the trainer. It immediately kills any process that outlives the script.
exec sysmon run -o "runs/$SLURM_JOB_ID/sysmon.json" -- python "$@"
