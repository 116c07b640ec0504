# EmbryoScope databases: one .pdb file, or a folder of them. They need no pattern.
#   embryo-dist shards build --config shards/embryoscope.yaml --images exports --labels grades.xlsx --out data
# The table names an embryo as <file name>_<well>, or with the columns Slide ID and Well.
hpi: [90, 115]
planes: [-15, 0, 15]

# Our name for a column: its heading in your table.
columns:
  grade: ASEBIR

# The quality task of Payá et al. Grade D gets no class.
classes:
  quality:
    column: grade
    values:
      high: [A, B]
      low: [C]
