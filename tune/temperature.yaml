# The temperature of the contrastive loss (Payá et al., figure 3). Nothing is pruned, so the curve is fair.
search: grid
prune: false
space:
  temperature: [0.02, 0.05, 0.1, 0.2, 0.4, 0.7, 1.0]
