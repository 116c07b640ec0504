# How many of the encoder's blocks to train, counted from its output. ResNet-50 has five.
# With `--init RUN --task quality --method ce` this is the transfer of Payá et al., figure 4.
search: grid
prune: false
space:
  unfreeze: [0, 1, 2, 3, 4, all]
