type: slurm
