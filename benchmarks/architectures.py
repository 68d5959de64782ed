"""Print which explainers serve which architectures: `python benchmarks/architectures.py [NAME ...]`.

Each model has random weights. Its chosen layer must give the map of a layer that is known to be right, read
with axes that are stated here. The choice must also survive a change of every weight.
"""

import sys
import time
from dataclasses import dataclass
from functools import partial

import timm
import torch
import torch.nn.functional as F
import torchvision
import transformers

import lightning_xai as xai
from lightning_xai.engine.batch import probe_of
from lightning_xai.explainers.layer_search import layers_of


@dataclass
class Case:
    library: str
    name: str
    build: object
    size: tuple[int, int]
    layer: str
    grid: tuple[int, int]
    # "first" or "last" for the place of the channels, or the number of tokens before the patches.
    axes: str | int
    rolls_out: bool = False


def from_timm(name, size, *known, sized=False, **options):
    options |= {"img_size": size} if sized else {}
    return Case("timm", name, partial(timm.create_model, name, num_classes=5, **options), size, *known)


def from_torchvision(name, size, *known, **options):
    build = partial(torchvision.models.get_model, name, num_classes=5, **options)
    return Case("torchvision", name, build, size, *known)


def from_hub(name, size, *known, **options):
    def build():
        config = transformers.AutoConfig.for_model(name, num_labels=5, architectures=[], **options)
        return transformers.AutoModelForImageClassification.from_config(config)

    return Case("Hugging Face", name, build, size, *known)


def small_mixer():
    """As many channels as tokens, so that shapes do not tell the axes."""
    return timm.models.MlpMixer(num_classes=5, img_size=32, patch_size=4, num_blocks=2, embed_dim=64)


def small_torchvision_vit():
    return torchvision.models.VisionTransformer(32, 8, 2, 2, 32, 64, num_classes=5)


SQUARE, WIDE, TALL = (64, 64), (64, 96), (96, 64)
THIN = {"sized": True, "depth": 2, "embed_dim": 48, "num_heads": 3}
BLOCKS = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
STAGES = {"embed_dim": 16, "depths": [2, 2], "num_heads": [2, 2], "window_size": 4}
CASES = [
    from_timm("resnet18", (32, 32), "layer3", (2, 2), "first"),
    from_timm("resnest14d", WIDE, "layer4", (2, 3), "first"),
    from_timm("efficientnet_b0", TALL, "bn2", (3, 2), "first"),
    from_timm("regnety_002", SQUARE, "s4", (2, 2), "first"),
    from_timm("convnext_atto", WIDE, "stages", (2, 3), "first"),
    from_timm("hrnet_w18_small", SQUARE, "final_layer", (2, 2), "first"),
    from_timm("vit_tiny_patch16_224", WIDE, "blocks.1.norm1", (4, 6), 1, True, **THIN),
    from_timm("vit_small_patch14_reg4_dinov2", (56, 84), "blocks.1.norm1", (4, 6), 5, True, **THIN),
    from_timm("deit_tiny_distilled_patch16_224", TALL, "blocks.1.norm1", (6, 4), 2, True, **THIN),
    from_timm("vit_base_patch16_siglip_224", SQUARE, "norm", (4, 4), 0, True, **THIN),
    from_timm("vit_wee_patch16_reg1_gap_256", WIDE, "norm", (4, 6), 1, True, **THIN),
    from_timm("eva02_tiny_patch14_224", (56, 56), "norm", (4, 4), 1, True, **THIN),
    from_timm("beit_base_patch16_224", SQUARE, "norm", (4, 4), 1, True, **THIN),
    from_timm("cait_xxs24_224", SQUARE, "blocks_token_only.1.norm1", (4, 4), 1, True, **THIN),
    from_timm("vit_tiny_r_s16_p8_224", (96, 128), "blocks.1.norm1", (3, 4), 1, True, **THIN),
    from_timm("xcit_nano_12_p16_224", WIDE, "cls_attn_blocks.1.norm1", (4, 6), 1, depth=2),
    from_timm("pit_ti_224", (128, 128), "transformers.2.blocks.3.norm1", (4, 4), 1, sized=True),
    from_timm("swin_tiny_patch4_window7_224", (32, 64), "norm", (4, 8), "last", sized=True, **STAGES),
    from_timm(
        "swinv2_tiny_window8_256",
        (128, 128),
        "norm",
        (16, 16),
        "last",
        sized=True,
        **STAGES | {"embed_dim": 8},
    ),
    from_timm("pvt_v2_b0", WIDE, "stages", (2, 3), "first"),
    from_timm("levit_128s", (128, 128), "stages", (2, 2), 0, sized=True),
    from_timm("mobilevit_xxs", (64, 128), "final_conv", (2, 4), "first"),
    from_timm("mobilevitv2_050", SQUARE, "stages", (2, 2), "first"),
    from_timm("maxvit_pico_rw_256", SQUARE, "norm", (2, 2), "first", sized=True),
    from_timm("efficientformerv2_s0", SQUARE, "norm", (2, 2), "first", sized=True),
    from_timm("hiera_tiny_224", (224, 224), "blocks.4", (7, 7), 0, embed_dim=16, stages=(1, 1, 1, 2)),
    from_timm("coat_lite_tiny", SQUARE, "serial_blocks4.1.norm1", (2, 2), 1, sized=True),
    Case("timm", "mixer", small_mixer, (32, 32), "norm", (8, 8), 0),
    from_timm("resmlp_12_224", WIDE, "norm", (4, 6), 0, sized=True),
    from_timm("gmlp_ti16_224", TALL, "norm", (6, 4), 0, sized=True),
    from_timm("poolformer_s12", WIDE, "stages", (2, 3), "first"),
    from_timm("nest_tiny", SQUARE, "norm", (4, 4), "last", sized=True),
    from_timm("twins_svt_small", WIDE, "norm", (2, 3), 0),
    from_timm("convit_tiny", SQUARE, "blocks.11.norm1", (4, 4), 1, sized=True),
    from_timm("tnt_s_patch16_224", SQUARE, "blocks.11.norm_out", (4, 4), 1, sized=True),
    from_timm("mvitv2_tiny", SQUARE, "norm", (2, 2), 0, sized=True),
    from_timm("mambaout_femto", WIDE, "stages", (2, 3), "last"),
    from_torchvision("resnet18", WIDE, "layer4", (2, 3), "first"),
    from_torchvision("vgg11", (32, 32), "features.19", (2, 2), "first"),
    from_torchvision("squeezenet1_1", WIDE, "classifier.2", (3, 5), "first"),
    from_torchvision("densenet121", SQUARE, "features", (2, 2), "first"),
    from_torchvision("googlenet", TALL, "inception5b", (3, 2), "first", init_weights=False),
    from_torchvision("mobilenet_v3_small", WIDE, "features", (2, 3), "first"),
    from_torchvision("shufflenet_v2_x0_5", SQUARE, "conv5", (2, 2), "first"),
    from_torchvision("swin_t", WIDE, "norm", (2, 3), "last"),
    Case("torchvision", "vit", small_torchvision_vit, (32, 32), "encoder_layer_1.ln_1", (4, 4), 1, True),
    from_hub("resnet", WIDE, "encoder.stages.1", (8, 12), "first", hidden_sizes=[16, 32], depths=[1, 1]),
    from_hub("convnext", TALL, "encoder.stages.3", (3, 2), "first", hidden_sizes=[8, 16, 24, 32]),
    from_hub("vit", WIDE, "1.layernorm_before", (4, 6), 1, True, image_size=WIDE, **BLOCKS),
    from_hub("deit", SQUARE, "1.layernorm_before", (4, 4), 2, True, image_size=64, **BLOCKS),
    from_hub("dinov2_with_registers", (56, 84), "layernorm", (4, 6), 5, True, patch_size=14, **BLOCKS),
    from_hub("swin", (32, 64), "swin.layernorm", (4, 8), 0, image_size=(32, 64), **STAGES),
    from_hub("segformer", WIDE, "segformer.stages.3", (2, 3), "first"),
]


def stirred(model):
    """Move every weight, as training would."""
    with torch.no_grad():
        for weight in model.parameters():
            weight += torch.randn_like(weight) * (0.2 if weight.ndim < 2 else weight[0].numel() ** -0.5)
    return model


def calibrated(model, images):
    """Give each BatchNorm the statistics that let a signal through."""
    norms = [module for module in model.modules() if hasattr(module, "running_mean")]
    for norm in norms:
        norm.train().momentum = None
    with torch.no_grad():
        model(images)
    return model.eval()


def known_map(model, images, target, case):
    """Grad-CAM at the stated layer, with the stated axes."""
    modules = dict(model.named_modules())
    name = case.layer if case.layer in modules else next(n for n in modules if n.endswith(f".{case.layer}"))
    outputs = []

    def keep(module, args, output):
        outputs.append(output[0] if isinstance(output, tuple) else output)
        return None if isinstance(output, tuple) else output.clone()

    with modules[name].register_forward_hook(keep):
        logits = model(images)
    logits = getattr(logits, "logits", logits)
    pair = outputs[-1], torch.autograd.grad(logits[:, target].sum(), outputs[-1])[0]
    if case.axes == "last":
        pair = [part.permute(0, 3, 1, 2) for part in pair]
    elif case.axes != "first":
        pair = [part[:, case.axes :].transpose(1, 2).unflatten(2, case.grid) for part in pair]
    assert pair[0].shape[2:] == case.grid, f"the known layer is {tuple(pair[0].shape)}"
    signed = (pair[0] * pair[1].mean((2, 3), keepdim=True)).sum(1, keepdim=True).detach()
    return F.interpolate(signed.relu(), case.size, mode="bilinear")


def choice(model, images):
    with probe_of(model, images) as probe:
        probe.subject.need_gradients()
        start = time.process_time()
        layer = layers_of(probe.subject).last()
        return layer, time.process_time() - start


def examine(case):
    """The chosen layer, the seconds that choosing took, and the faults found."""
    torch.manual_seed(0)
    model, images = case.build().eval(), torch.randn(4, 3, *case.size)
    first, _ = choice(model, images)
    model = calibrated(stirred(model), images)
    layer, seconds = choice(model, images)
    # On random weights the ReLU can leave nothing of one class's maps.
    candidates = ((target, known_map(model, images, target, case)) for target in range(5))
    target, known = next(pair for pair in candidates if pair[1].any())
    maps = xai.explain(model, images, "grad_cam", target)
    try:
        rolled = xai.explain(model, images, "attention_rollout")
    except xai.NotApplicable:
        rolled = None
    checks = {
        f"the choice was {first.name} at first": first == layer,
        "not the known grid": layer.layout.size == case.grid,
        "not the known map": (maps - known).norm() <= 1e-3 * known.norm(),
        "constant maps": maps.flatten(1).std(1).any(),
        "roll-out": (rolled is not None and bool(rolled.flatten(1).std(1).all())) == case.rolls_out,
    }
    return layer, seconds, [fault for fault, passed in checks.items() if not passed]


def main(names):
    print("| Library | Model | Input | Grad-CAM layer | Grid | Roll-out | Probe, ms | Faults |")
    print("| --- " * 8 + "|")
    failed = False
    for case in CASES:
        if names and case.name not in names:
            continue
        layer, seconds, faults = examine(case)
        failed |= bool(faults)
        extra = f" + {layer.layout.prefix}" if layer.layout.prefix else ""
        cells = [
            case.library,
            f"`{case.name}`",
            "{}x{}".format(*case.size),
            f"`{layer.name}`",
            "{}x{}".format(*layer.layout.size) + extra,
            "yes" if case.rolls_out else "refused",
            f"{1000 * seconds:.0f}",
            "; ".join(faults) or "none",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)
    return failed


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
