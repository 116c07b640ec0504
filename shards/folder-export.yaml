# A folder a slide, a well and a focal plane, with frames named by run: S0442/WELL01/F-15/001.jpg.
#   embryo-dist shards build --config shards/folder-export.yaml --images export --times times.csv \
#       --labels grades.csv --out data
# times.csv has the columns slide, run and hpi. That frame's embryo is S0442_1.
pattern: "{slide}/WELL{well}/F{focal}/{run}.jpg"
hpi: [90, 115]

# Gardner grades, such as 3AA or 1B-B-. The first class that matches wins: set the cut-offs to your clinic's.
classes:
  quality:
    column: grade
    values:
      good: ["[3-6][AB][AB]*", "[3-6][AB][+-][AB]*"]
      poor: ["[1-6]*"]
