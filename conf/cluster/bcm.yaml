# bignlp-hp-tool's name for Slurm.
like: slurm
