# The projection head (Payá et al., table 3).
search: grid
prune: false
space:
  head: [mlp, kmeans, rff]
