"""A vision transformer for small images."""

from typing import Any

from timm.models.vision_transformer import VisionTransformer
from torch import Tensor

from lightning_xai.models.classifier import Classifier


class ViT(Classifier):
    """timm's vision transformer with a class token. The defaults give a 4x4 grid on 32-pixel images.

    Args:
        num_classes: The number of outputs.
        image_size: The side of the input, in pixels.
        patch_size: The side of a patch, in pixels.
        width: The size of a token.
        depth: The number of blocks.
        heads: Attention heads in a block.
        mlp_width: The hidden size of a block's MLP.
        weights: A safetensors file to start from, with timm's keys.
        lr: AdamW's peak learning rate.
        weight_decay: AdamW's weight decay.
        warmup_epochs: The length of the linear warm-up, cut to a tenth of the run.
        label_smoothing: Applied in training only.
    """

    net: Any

    def __init__(
        self,
        num_classes: int = 10,
        image_size: int = 32,
        patch_size: int = 8,
        width: int = 384,
        depth: int = 6,
        heads: int = 6,
        mlp_width: int = 1536,
        weights: str | None = None,
        lr: float = 1e-3,
        weight_decay: float = 0.03,
        warmup_epochs: float = 5,
        label_smoothing: float = 0.1,
    ) -> None:
        super().__init__()
        if image_size % patch_size or width % heads:
            raise ValueError(
                f"patch_size ({patch_size}) must divide image_size ({image_size}), "
                f"and heads ({heads}) must divide width ({width})."
            )
        weights = weights and str(weights)
        self.save_hyperparameters()
        self.net = VisionTransformer(
            img_size=image_size,
            patch_size=patch_size,
            num_classes=num_classes,
            embed_dim=width,
            depth=depth,
            num_heads=heads,
            mlp_ratio=(mlp_width + 0.5) / width,  # timm rounds the product down.
        )
        if weights:
            self.load_weights(weights)

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        # On a CPU the fused kernel's backward pass is so slow in bf16 that it doubles the time of an epoch.
        fused = {block.attn: block.attn.fused_attn for block in self.net.blocks}
        for attention in fused:
            attention.fused_attn &= self.device.type != "cpu"
        try:
            return super().training_step(batch)
        finally:
            for attention, flag in fused.items():
                attention.fused_attn = flag
