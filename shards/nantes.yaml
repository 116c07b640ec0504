# The Nantes time-lapse set (Gomez et al.). Its layout and time tables are recognised without a pattern.
#   embryo-dist shards build --config shards/nantes.yaml --images nantes \
#       --labels nantes/embryo_dataset_grades.csv --out data
# The part of a video's name before the first dash is taken for the couple.
hpi: [90, 115]

classes:
  quality:
    column: icm
    values:
      good: [A]
      poor: [B, C]
