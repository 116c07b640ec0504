# Ready-made crops in a folder a class: good/17.png. The label column is `label`.
#   embryo-dist shards build --config shards/image-folder.yaml --images photos --out data
# If you know the patients, give them with --labels and take out group_by.
pattern: "{label}/{embryo}.{*}"
crop: none
group_by: embryo
