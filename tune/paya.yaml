# Payá et al. 2022, tables 2 to 5 and figures 3 to 10, on your own shards. They need frames at 90 and
# 115 hpi and the columns viability and quality; `--hpi 115` or `--task viability` runs the part that you have.
seeds: 3
defaults: {task: viability, hpi: 90}

runs:
  supcon: {}
  vgg16: {backbone: vgg16.tv_in1k}
  kmeans: {head: kmeans}
  rff: {head: rff}
  temperature-0.05: {temperature: 0.05}
  temperature-0.2: {temperature: 0.2}
  temperature-0.5: {temperature: 0.5}
  temperature-1: {temperature: 1.0}
  ce: {method: ce}
  supcon-day-5: {hpi: 115}
  ce-day-5: {hpi: 115, method: ce}

  scratch: {task: quality, method: ce}
  transfer: {task: quality, method: ce, init: supcon}
  unfreeze-0: {task: quality, method: ce, init: supcon, unfreeze: 0}
  unfreeze-1: {task: quality, method: ce, init: supcon, unfreeze: 1}
  unfreeze-2: {task: quality, method: ce, init: supcon, unfreeze: 2}
  unfreeze-3: {task: quality, method: ce, init: supcon, unfreeze: 3}
  scratch-day-5: {task: quality, method: ce, hpi: 115}
  transfer-day-5: {task: quality, method: ce, hpi: 115, init: supcon-day-5}

tables:
  "Table 2: encoders":
    by: [backbone]
    runs: [supcon, vgg16]
  "Table 3: projection heads":
    by: [head]
    runs: [supcon, kmeans, rff]
  "Figure 3: temperature":
    by: [temperature]
    runs: [supcon, temperature-0.05, temperature-0.2, temperature-0.5, temperature-1]
    figures: [curve]
  "Figure 4: blocks unfrozen in transfer":
    by: [unfreeze]
    runs: [transfer, unfreeze-0, unfreeze-1, unfreeze-2, unfreeze-3]
    figures: [curve]
  "Table 4 and figures 5 to 8: viability":
    split: test
    by: [hpi, method]
    runs: [ce, supcon, ce-day-5, supcon-day-5]
    figures: [roc, tsne, gradcam]
  "Table 5 and figures 9 and 10: quality":
    split: test
    by: [hpi, init]
    runs: [scratch, transfer, scratch-day-5, transfer-day-5]
    figures: [roc, tsne]
