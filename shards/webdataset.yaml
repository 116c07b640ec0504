# Other people's WebDataset tars: an image for each key, with its label in KEY.cls or KEY.json.
#   embryo-dist shards build --config shards/webdataset.yaml --images tars --out data
# If KEY.json has a `patient`, take out group_by.
crop: none
group_by: embryo
