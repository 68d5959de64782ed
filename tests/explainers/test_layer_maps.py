import copy
from contextlib import suppress

import captum.attr
import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import lightning_xai as xai
from lightning_xai.engine.batch import probe_of
from lightning_xai.explainers.attention import Attention
from lightning_xai.explainers.layer_search import layers_of
from tests.support import toys
from tests.support.maps import TARGET, assert_same_maps


def enlarged(maps, size=(16, 16)):
    return F.interpolate(maps.detach(), size, mode="bilinear")


def captum_grad_cam(model, layer, images):
    maps = captum.attr.LayerGradCam(model, layer).attribute(images, TARGET, relu_attributions=True)
    return enlarged(maps, images.shape[2:])


def hooks(model):
    tables = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks")
    return sum(len(getattr(module, table)) for module in model.modules() for table in tables)


def probed(model, images):
    with probe_of(model, images) as probe:
        return layers_of(probe.subject)


@pytest.mark.parametrize("build", [toys.cnn, toys.vit])
def test_saliency_is_captums(build):
    model, images = build(), toys.images()
    expected = captum.attr.Saliency(model).attribute(images.clone().requires_grad_(), TARGET)
    assert_same_maps(xai.explain(model, images, "saliency", TARGET, chunk_size=3), expected)


@pytest.mark.parametrize(("layer", "index"), [(None, 3), ("0", 0), ("2", 2), ("4", 4)])
def test_grad_cam_is_captums(layer, index):
    model, images = toys.cnn(), toys.images()
    maps = xai.explain(model, images, xai.GradCAM(layer), TARGET)
    assert_same_maps(maps, captum_grad_cam(model, model[index], images))


@pytest.mark.parametrize("layer", [None, "0", "1", "2"])
def test_an_in_place_relu_gives_the_map_of_its_twin(layer):
    twin, model, images = toys.cnn(), toys.cnn(activation=lambda: nn.ReLU(inplace=True)), toys.images()
    expected = captum_grad_cam(twin, twin[int(layer or 3)], images)
    assert_same_maps(xai.explain(model, images, xai.GradCAM(layer), TARGET), expected)


@pytest.mark.parametrize(("layer", "index"), [(None, 4), ("2", 4), ("1", 3)])
def test_a_module_called_twice_is_read_at_its_last_call(layer, index):
    torch.manual_seed(0)
    convolution, relu, images = nn.Conv2d(6, 6, 3, padding=1), nn.ReLU(), toys.images()
    parts = [
        nn.Conv2d(3, 6, 3),
        convolution,
        relu,
        convolution,
        relu,
        nn.Flatten(),
        nn.Linear(6 * 14 * 14, 3),
    ]
    twin = nn.Sequential(*map(copy.deepcopy, parts))
    maps = xai.explain(nn.Sequential(*parts), images, xai.GradCAM(layer), TARGET)
    assert_same_maps(maps, captum_grad_cam(twin, twin[index], images))


@pytest.mark.parametrize("layer", ["layer3", "layer2.0.conv1", "layer2.0.bn1", "layer2.0.downsample"])
def test_folded_norms_leave_a_layers_map_as_it_was(layer):
    torch.manual_seed(0)
    model, images = torchvision.models.resnet18(num_classes=3), toys.images(size=(32, 32))
    model(images)
    expected = xai.explain(model, images, xai.GradCAM(layer), TARGET)
    with probe_of(model, images) as probe:
        maps = probe.attribution(xai.GradCAM(layer), TARGET)
        assert probe.subject.view is not None
    assert (maps - expected).norm() < 0.02 * expected.norm()


def test_a_model_that_loops_over_samples_needs_chunks_of_one():
    class Looping(nn.Sequential):
        def forward(self, images):
            return torch.cat([self[0](image[None]) for image in images])

    model, images = Looping(toys.cnn()), toys.images()
    with pytest.raises(ValueError, match="chunk_size=1"):
        xai.explain(model, images, "grad_cam")
    expected = xai.explain(toys.cnn(), images, "grad_cam")
    assert_same_maps(xai.explain(model, images, "grad_cam", chunk_size=1), expected)


def test_a_dead_layer_is_refused_with_the_reason_and_a_live_one():
    with pytest.raises(xai.NotApplicable, match=r"'blocks.1' is dead.*class-token.*'blocks.1.norm1'"):
        xai.explain(toys.vit(), toys.images(), xai.GradCAM("blocks.1"))


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        ("head", "no spatial or token grid"),
        ("norm1", "Choose from: blocks.0.norm1, blocks.1.norm1"),
        ("blokcs", "Choose from: .*blocks.1"),
        (nn.ReLU(), "not a part"),
    ],
)
def test_a_wrong_layer_is_refused(layer, message):
    with pytest.raises(ValueError, match=message):
        xai.explain(toys.vit(), toys.images(), xai.GradCAM(layer))


@pytest.mark.parametrize("explainer", ["grad_cam", "attention_rollout"])
def test_models_with_no_grid_are_refused(explainer):
    with pytest.raises(xai.NotApplicable, match=r"[Uu]se `(saliency|grad_cam)`"):
        xai.explain(nn.Sequential(nn.Flatten(), nn.Linear(768, 3)), toys.images(), explainer)
    with pytest.raises(xai.NotApplicable, match=r"[Uu]se `(saliency|grad_cam)`"):
        xai.explain(nn.Linear(5, 3), torch.rand(4, 5), explainer)


@pytest.mark.parametrize("build", [toys.cnn, toys.vit])
def test_the_layers_do_not_depend_on_the_weights(build):
    """Heads and residual branches often start at zero."""
    model, images = build(), toys.images()
    before = probed(model, images)
    for name, weight in model.named_parameters():
        nn.init.constant_(weight, 0.1 * name.endswith("bias"))
    with torch.autograd.set_detect_anomaly(True):
        after = probed(model, images)
    assert after.grids == before.grids
    assert (after.live, after.last()) == (before.live, before.last())


def test_a_convolutional_model_is_probed_in_one_call():
    model, sizes = torchvision.models.resnet18(num_classes=3), []
    with probe_of(model, toys.images(size=(32, 32))) as probe:
        probe.subject.need_gradients()
        model.register_forward_pre_hook(lambda module, args: sizes.append(len(args[0])))
        assert layers_of(probe.subject).last().name == "layer3"
    assert sizes == [1]


@pytest.mark.parametrize("chunk_size", [1, 3])
def test_probing_respects_the_chunk_size(chunk_size):
    model, images, sizes = toys.vit(), toys.images(), []
    expected = xai.explain(model, images, "grad_cam")
    model.register_forward_pre_hook(lambda module, args: sizes.append(len(args[0])))
    assert_same_maps(xai.explain(model, images, "grad_cam", chunk_size=chunk_size), expected)
    assert max(sizes) == chunk_size


def test_swin_with_as_many_channels_as_rows_and_columns():
    torch.manual_seed(0)
    options = {"embed_dim": 8, "depths": [2], "num_heads": [2], "window_size": 4, "num_classes": 3}
    model, images = timm.models.SwinTransformer(img_size=16, patch_size=2, **options).eval(), toys.images()
    layers = {layer.name: layer.layout.order for layer in probed(model, images).live}
    assert layers["patch_embed.proj"] == "channels_first"
    assert layers["patch_embed"] == layers["layers.0.blocks.0"] == "channels_last"
    features = model.forward_features(images)
    assert features.shape[1:] == (8, 8, 8)
    (gradient,) = torch.autograd.grad(model.forward_head(features)[range(4), TARGET].sum(), features)
    expected = torch.einsum("bhwc,bc->bhw", features, gradient.mean((1, 2))).relu()[:, None]
    assert_same_maps(xai.explain(model, images, "grad_cam", TARGET), enlarged(expected))
    with pytest.raises(xai.NotApplicable, match="within windows"):
        xai.explain(model, images, "attention_rollout")


def test_shuffled_tokens_are_no_grid():
    class Shuffle(nn.Module):
        def forward(self, tokens):
            return tokens.flip(1)

    model = toys.vit(class_token=False, global_pool="avg")
    model.norm_pre = Shuffle()
    assert "norm_pre" not in [layer.name for layer in probed(model, toys.images()).grids]


def unfused_attention(block, tokens):
    query, key, _ = block.attn.qkv(block.norm1(tokens)).unflatten(2, (3, 2, -1)).permute(2, 0, 3, 1, 4)
    return (query @ key.mT / query.shape[-1] ** 0.5).softmax(-1).mean(1)


def rolled(attentions):
    product = torch.eye(attentions[0].shape[-1])
    for attention in attentions:
        mixed = (attention + torch.eye(attention.shape[-1])) / 2
        product = (mixed / mixed.sum(-1, keepdim=True)) @ product
    return product


def sharpened(model):
    """Fresh attention is nearly uniform, and would hide a wrong grid."""
    for weight in model.parameters():
        nn.init.normal_(weight, std=0.3)
    return model.eval()


@pytest.mark.parametrize(
    ("size", "options", "prefix", "start"),
    [
        ((16, 16), {}, 1, slice(1)),
        ((16, 32), {}, 1, slice(1)),
        ((32, 16), {"reg_tokens": 4}, 5, slice(1)),
        ((16, 32), {"class_token": False, "global_pool": "avg"}, 0, slice(None)),
        ((16, 16), {"class_token": False, "global_pool": "avg", "reg_tokens": 4}, 4, slice(4, None)),
    ],
)
def test_roll_out_and_grad_cam_of_a_vit(size, options, prefix, start):
    model, images = sharpened(toys.vit(size, **options)), toys.images(size=size)
    grid = size[0] // 4, size[1] // 4
    tokens, attentions = model._pos_embed(model.patch_embed(images)), []
    for block in model.blocks:
        attentions.append(unfused_attention(block, tokens))
        tokens = block(tokens)
    expected = rolled(attentions)[:, start, prefix:].mean(1).view(4, 1, *grid)
    assert_same_maps(xai.explain(model, images, "attention_rollout"), enlarged(expected, size))

    layer = model.norm if "global_pool" in options else model.blocks[1].norm1
    activation = captum.attr.LayerActivation(model, layer).attribute(images)[:, prefix:]
    gradient = captum.attr.LayerGradientXActivation(model, layer, multiply_by_inputs=False)
    weights = gradient.attribute(images, TARGET)[:, prefix:].mean(1, keepdim=True)
    expected = (activation * weights).sum(2).relu().view(4, 1, *grid)
    assert_same_maps(xai.explain(model, images, "grad_cam", TARGET), enlarged(expected, size))


def test_roll_out_of_torchvisions_vit():
    torch.manual_seed(0)
    model, images = (
        sharpened(torchvision.models.VisionTransformer(16, 4, 2, 2, 32, 32, num_classes=3)),
        toys.images(),
    )
    tokens = torch.cat([model.class_token.expand(4, -1, -1), model._process_input(images)], 1)
    tokens, attentions = tokens + model.encoder.pos_embedding, []
    for block in model.encoder.layers:
        attentions.append(block.self_attention(*[block.ln_1(tokens)] * 3)[1])
        tokens = block(tokens)
    expected = rolled(attentions)[:, 0, 1:].view(4, 1, 4, 4)
    assert_same_maps(xai.explain(model, images, "attention_rollout"), enlarged(expected))


class HandWritten(nn.Module):
    """Patches cut with no convolution, the sequence axis first, and the class token last."""

    def __init__(self):
        super().__init__()
        self.embed, self.token, self.head = nn.Linear(48, 16), nn.Parameter(torch.zeros(16)), nn.Linear(16, 3)
        self.blocks = nn.ModuleList(nn.TransformerEncoderLayer(16, 2, 16) for _ in range(2))

    def tokens(self, images):
        patches = self.embed(F.unfold(images, 4, stride=4).permute(2, 0, 1))
        return torch.cat([patches, self.token.expand(1, len(images), -1)])

    def forward(self, images):
        tokens = self.tokens(images)
        for block in self.blocks:
            tokens = block(tokens)
        return self.head(tokens[-1])


def test_a_hand_written_transformer():
    torch.manual_seed(0)
    model, images = sharpened(HandWritten()), toys.images(size=(16, 24))
    tokens, attentions = model.tokens(images), []
    for block in model.blocks:
        attentions.append(block.self_attn(tokens, tokens, tokens)[1])
        tokens = block(tokens)
    expected = rolled(attentions)[:, -1, :-1].view(4, 1, 4, 6)
    assert_same_maps(xai.explain(model, images, "attention_rollout"), enlarged(expected, (16, 24)))
    assert probed(model, images).last().name == "blocks.0"


@pytest.mark.parametrize("kind", ["vit", "roberta"])
def test_roll_out_of_hugging_face_models(kind):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    blocks = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
    if kind == "vit":
        config = transformers.ViTConfig(image_size=16, patch_size=4, **blocks)
        model, inputs = transformers.ViTForImageClassification(config), {"pixel_values": toys.images()}
    else:
        model = transformers.RobertaForSequenceClassification(
            transformers.RobertaConfig(vocab_size=30, **blocks)
        )
        mask = (torch.arange(7) < torch.tensor([7, 5, 4, 6])[:, None]).long()
        inputs = {"input_ids": torch.randint(3, 30, (4, 7)), "attention_mask": mask}
    assert sharpened(model).config._attn_implementation == "sdpa"
    fused = xai.explain(model, inputs, "attention_rollout")
    model.set_attn_implementation("eager")
    row = rolled([heads.mean(1) for heads in model(**inputs, output_attentions=True).attentions])[
        :, 0
    ].detach()
    expected = enlarged(row[:, 1:].view(4, 1, 4, 4)) if kind == "vit" else row
    assert_same_maps(fused, expected)
    assert_same_maps(xai.explain(model, inputs, "attention_rollout"), expected)


@settings(derandomize=True, deadline=None, max_examples=30)
@given(
    st.sampled_from(["none", "causal", "boolean", "added"]),
    st.sampled_from([None, 0.7]),
    st.sampled_from([1, 2]),
)
def test_captured_weights_give_the_fused_output(masking, scale, groups):
    torch.manual_seed(0)
    query, (key, value) = torch.randn(2, 4, 5, 8), torch.randn(2, 2, 4 // groups, 5, 8)
    masks = {"boolean": torch.rand(5, 5) > 0.4, "added": torch.randn(2, 1, 5, 5)}
    options = {"is_causal": masking == "causal", "scale": scale, "enable_gqa": groups > 1}
    fused = F.scaled_dot_product_attention(query, key, value, masks.get(masking), **options)
    with Attention(unfused=True):
        assert_close(F.scaled_dot_product_attention(query, key, value, masks.get(masking), **options), fused)


@pytest.mark.parametrize("explainer", ["grad_cam", "attention_rollout"])
def test_a_split_whose_patches_lie_differently_is_refused(explainer):
    turned = {"turned": xai.Unpaired(toys.loader(toys.images(size=(32, 16))))}
    clean = toys.loader(toys.images(size=(16, 32)), toys.labels())
    with pytest.raises(ValueError, match="Resize every split"):
        xai.evaluate(HandWritten(), clean, [xai.AttributionDrift([explainer])], shifts=turned)


@pytest.mark.parametrize("explainer", ["saliency", "grad_cam", "attention_rollout"])
def test_no_hook_is_left_whichever_call_fails(explainer):
    model, forward, calls = toys.vit(), toys.vit().forward_head, []

    def failing(features):
        calls.append(None)
        if len(calls) == doomed:
            raise ZeroDivisionError
        return forward(features)

    model.forward_head, doomed = failing, 0
    xai.explain(model, toys.images(), explainer)
    for doomed in range(2, len(calls) + 1):
        calls.clear()
        # A failure on the trial batch of one is taken for the model's habit.
        with suppress(ZeroDivisionError):
            xai.explain(model, toys.images(), explainer)
        assert len(calls) >= doomed and hooks(model) == 0


def test_explainers_compare_by_value():
    assert xai.GradCAM("layer4") == xai.GradCAM("layer4") != xai.GradCAM("layer3")
    assert xai.GradCAM(name="other").key == xai.GradCAM().key


def test_a_map_of_the_wrong_shape_is_refused():
    class Flat(xai.Explainer):
        def attribute(self, probe, target):
            return probe.inputs.values.flatten(1)

    with pytest.raises(ValueError, match=r"'flat' gave \(4, 768\)"):
        xai.explain(toys.cnn(), toys.images(), Flat())
