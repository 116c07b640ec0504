# One TIFF a moment, with a page for each focal plane: E12_115h.tif.
#   embryo-dist shards build --config shards/tiff-stacks.yaml --images stacks --labels grades.csv --out data
# For a whole time-lapse in one file, take {hpi} out of the pattern and add start and interval.
# A hyperstack or OME-TIFF names its own axes, and needs page_planes only for the planes' names.
pattern: "{embryo}_{hpi}h.tif"
page_planes: [-45, -30, -15, 0, 15, 30, 45]
hpi: [90, 115]
