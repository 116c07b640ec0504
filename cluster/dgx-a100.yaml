# One DGX A100: 8 GPUs, 128 cores, 1 TB of memory or more. `--gpus 2` takes a share of it.
gpus: 8
cpus_per_gpu: 12
memory: 200G
time: "12:00:00"

# Your site's names:
# partition: dgx
# account: ivf
# modules: [cuda]
# container: /images/embryo-dist.sqsh
