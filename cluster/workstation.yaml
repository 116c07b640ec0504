# A workstation with one GPU, shared through Slurm.
gpus: 1
cpus: 8
memory: 24G
