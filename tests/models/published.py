"""Tiny networks with random weights, saved as their libraries publish them."""

import json

import timm
import torch
import transformers

MEAN, STD = [0.4, 0.5, 0.6], [0.2, 0.3, 0.25]
VIT = {
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "patch_size": 8,
    "image_size": 48,
    "initializer_range": 0.2,
}
CNN = {"hidden_sizes": [8, 16], "depths": [1, 1], "embedding_size": 8}
FAMILIES = {
    "vit": ("ViTForImageClassification", VIT),
    "vit_mae": ("ViTMAEForPreTraining", VIT | {"decoder_hidden_size": 16, "decoder_num_hidden_layers": 1}),
    "vit_msn": ("ViTMSNModel", VIT),
    "deit": ("DeiTForImageClassificationWithTeacher", VIT),
    "dinov2": ("Dinov2Model", VIT),
    "dinov2_with_registers": ("Dinov2WithRegistersModel", VIT),
    "dinov3_vit": ("DINOv3ViTModel", VIT | {"num_register_tokens": 2}),
    "ijepa": ("IJepaModel", VIT),
    "resnet": ("ResNetForImageClassification", CNN),
    "regnet": ("RegNetModel", CNN | {"groups_width": 4}),
    "convnext": ("ConvNextForImageClassification", CNN | {"num_stages": 2}),
    "convnextv2": ("ConvNextV2Model", CNN | {"num_stages": 2}),
}


def transformers_folder(folder, family="vit_mae"):
    class_name, options = FAMILIES[family]
    torch.manual_seed(0)
    model = getattr(transformers, class_name)(transformers.AutoConfig.for_model(family, **options))
    model.save_pretrained(folder)
    edit_config(folder, _name_or_path=str(folder))  # As earlier releases of transformers wrote it.
    (folder / "preprocessor_config.json").write_text(json.dumps({"image_mean": MEAN, "image_std": STD}))
    return folder


def timm_folder(folder):
    torch.manual_seed(0)
    overlay = {"mean": MEAN, "std": STD}
    model = timm.create_model("test_vit", depth=2, num_heads=4, img_size=48, pretrained_cfg_overlay=overlay)
    timm.models._hub.save_for_hf(model, folder, safe_serialization=True)
    return folder


def edit_config(folder, **values):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | values))


def normalised(images, mean=MEAN, std=STD):
    return (images - torch.tensor(mean).view(-1, 1, 1)) / torch.tensor(std).view(-1, 1, 1)
