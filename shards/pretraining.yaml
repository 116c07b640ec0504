# A frame every two hours, for SimCLR. With --extend, every patient stays in her split.
#   embryo-dist shards build --config shards/pretraining.yaml --images exports --extend data --out frames
hpi: [24, 116]
every: 2
