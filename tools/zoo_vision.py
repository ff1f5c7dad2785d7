"""Image models of torchvision and timm."""

import importlib
from typing import Any

from zoo_cases import Builder, case, floats


def _torchvision(name: str, side: int = 32, **options: Any) -> Builder:
    return case(
        lambda: importlib.import_module("torchvision.models").get_model(name, **options),
        floats((3, side, side)),
    )


def _timm(name: str, side: int = 32, **options: Any) -> Builder:
    return case(
        lambda: importlib.import_module("timm").create_model(name, **options), floats((3, side, side))
    )


_FEW = {"num_classes": 10}
_NARROW = {"img_size": 32, "embed_dim": 48, "depth": 2, **_FEW}

CASES: dict[str, Builder] = {
    "torchvision/resnet18": _torchvision("resnet18", **_FEW),
    "torchvision/squeezenet1_1": _torchvision("squeezenet1_1", **_FEW),
    "torchvision/shufflenet_v2": _torchvision("shufflenet_v2_x0_5", **_FEW),
    "torchvision/mobilenet_v3": _torchvision("mobilenet_v3_small", **_FEW),
    "torchvision/efficientnet_b0": _torchvision("efficientnet_b0", **_FEW),
    "torchvision/googlenet": _torchvision("googlenet", 64, init_weights=False, **_FEW),
    "torchvision/lraspp": _torchvision("lraspp_mobilenet_v3_large", weights_backbone=None),
    "torchvision/swin": case(
        lambda: importlib.import_module("torchvision.models").SwinTransformer(
            [2, 2], 12, [2, 2], [2, 2], [3, 3]
        ),
        floats((3, 32, 32)),
    ),
    "torchvision/vit": case(
        lambda: importlib.import_module("torchvision.models").VisionTransformer(32, 8, 2, 2, 16, 32, 0.1),
        floats((3, 32, 32)),
    ),
    "timm/pretrained_resnet18": _timm("resnet18.a1_in1k", 64, pretrained=True),
    "timm/vit": _timm("vit_tiny_patch16_224", drop_path_rate=0.2, patch_drop_rate=0.3, **_NARROW),
    "timm/deit_distilled": _timm("deit_tiny_distilled_patch16_224", **_NARROW),
    "timm/beit": _timm("beit_base_patch16_224", **_NARROW),
    "timm/eva02": _timm("eva02_tiny_patch14_224", patch_size=8, **_NARROW),
    "timm/cait": _timm("cait_xxs24_224", **_NARROW),
    "timm/xcit": _timm("xcit_nano_12_p16_224", **_NARROW),
    "timm/mixer": _timm("mixer_s32_224", img_size=32, **_FEW),
    "timm/swin": _timm("swin_tiny_patch4_window7_224", 56, img_size=56, embed_dim=12, depths=(2, 2)),
    "timm/swinv2": _timm("swinv2_tiny_window8_256", 64, img_size=64, embed_dim=12, depths=(2, 2)),
    "timm/convnext": _timm("test_convnext", drop_path_rate=0.2),
    "timm/nfnet": _timm("test_nfnet"),
    "timm/byobnet": _timm("test_byobnet"),
    "timm/mambaout": _timm("test_mambaout"),
    "timm/tinynet_same_padding": _timm("tf_mobilenetv3_small_minimal_100", 33, **_FEW),
    "timm/edgenext": _timm("edgenext_xx_small", 64, **_FEW),
    "timm/efficientvit": _timm("efficientvit_b0", 64, **_FEW),
    "timm/levit": _timm("levit_128s", 64, img_size=64, depth=(1, 1, 1), **_FEW),
    "timm/pvt_v2": _timm("pvt_v2_b0", 64, depths=(1, 1, 1, 1), **_FEW),
    "timm/mobilevitv2": _timm("mobilevitv2_050", 64, **_FEW),
    "timm/features_only": _timm("test_resnet", features_only=True),
}
