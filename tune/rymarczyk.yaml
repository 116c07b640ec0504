# Rymarczyk et al. 2022, table 1: four architectures from random weights, supervised and with SimCLR.
# The paper gives no epochs, batch size or temperature: set yours with flags.
seeds: 4
defaults: {pretrained: false}

runs:
  tiny-supervised: {backbone: cbr-tiny, method: ce}
  tiny-simclr: {backbone: cbr-tiny, method: simclr}
  wide-supervised: {backbone: cbr-large-wide, method: ce}
  wide-simclr: {backbone: cbr-large-wide, method: simclr}
  tall-supervised: {backbone: cbr-large-tall, method: ce}
  tall-simclr: {backbone: cbr-large-tall, method: simclr}
  resnet18-supervised: {backbone: resnet18, method: ce}
  resnet18-simclr: {backbone: resnet18, method: simclr}

tables:
  "Table 1: supervised and self-supervised training":
    split: test
    spread: se
    by: [backbone, method]
    runs:
      [tiny-supervised, tiny-simclr, wide-supervised, wide-simclr,
       tall-supervised, tall-simclr, resnet18-supervised, resnet18-simclr]
