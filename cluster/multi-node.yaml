# Several whole nodes of 8 GPUs. The shards and --out must lie on a file system that they share.
nodes: 2
gpus: 8
cpus_per_gpu: 12
memory: 0  # All of it.
time: "04:00:00"
sbatch:
  exclusive: true
environment:
  NCCL_DEBUG: WARN
  # Where the nodes have several networks, name the one that joins them:
  # NCCL_SOCKET_IFNAME: ib0
  # GLOO_SOCKET_IFNAME: ib0

# Your site's names:
# partition: dgx
# account: ivf
