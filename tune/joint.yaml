# Temperature, head and unfreeze depth together: what `sweep` runs when it is given no other space.
search: optuna
trials: 24
space:
  temperature: {low: 0.02, high: 1.0, log: true}
  head: [mlp, kmeans, rff]
  unfreeze: [1, 2, 3, all]
