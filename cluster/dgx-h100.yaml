# One DGX H100: 8 GPUs, 112 cores, 2 TB of memory. `--gpus 2` takes a share of it.
gpus: 8
cpus_per_gpu: 12
memory: 400G
time: "12:00:00"

# Your site's names:
# partition: dgx
# account: ivf
# modules: [cuda]
# container: /images/embryo-dist.sqsh
