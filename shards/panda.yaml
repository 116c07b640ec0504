# The PANDA prostate biopsies (Bulten et al.), as tiles. Needs the `slides` extra.
#   embryo-dist shards build --config shards/panda.yaml --images panda --labels panda/train.csv --out tiles
# Each tile gets its slide's isup_grade and gleason_score, and `mask` (benign or cancer) from the mask.
pattern: "train_images/{embryo}.tiff"
group_by: embryo  # PANDA names no patients, so each slide is its own.
tile: 448
size: 224
max_tiles: 36

masks: "train_label_masks/{embryo}_mask.tiff"
mask_by: data_provider
mask_classes:
  benign: {radboud: [1, 2], karolinska: [1]}
  cancer: {radboud: [3, 4, 5], karolinska: [2]}
