# One video a well, named for its embryo.
#   embryo-dist shards build --config shards/videos.yaml --images videos --labels grades.csv --out data
# If videos start at different times, add --times with a table of embryo and start.
pattern: "{embryo}.avi"
start: 1.5    # hpi of the first frame
interval: 15  # minutes between frames
hpi: [90, 115]
