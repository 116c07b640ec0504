# Do more negatives help? A larger batch takes fewer steps, so each size gets its own best learning rate,
# and nothing is pruned. Add `--devices N` or `--chunk-size N` for batches that one GPU cannot hold.
search: grid
prune: false
space:
  batch_size: [16, 64, 256]
  lr: [1.0e-5, 4.0e-5, 1.6e-4]
