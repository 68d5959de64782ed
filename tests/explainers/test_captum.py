import copy

import captum.attr
import jsonargparse
import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from captum.attr._utils.lrp_rules import EpsilonRule, GammaRule
from torch import nn
from torch.testing import assert_close

import lightning_xai as xai
from lightning_xai.core.seeding import seed_globals
from lightning_xai.engine.batch import probe_of
from tests.support import toys

pytestmark = pytest.mark.filterwarnings("ignore:Setting .*hooks", "ignore:Input Tensor 0 did not")

TARGET = torch.tensor([0, 1, 2, 1])
SIZE = (8, 8)
QUADRANTS = torch.arange(4).view(1, 1, 2, 2).repeat_interleave(4, 2).repeat_interleave(4, 3)
BASELINES = toys.images(3, SIZE, seed=1)
NEURON = {"neuron_selector": (1, 2, 2)}
CALLS = {
    "Deconvolution": {},
    "DeepLift": {},
    "DeepLiftShap": {"baselines": BASELINES},
    "FeatureAblation": {"feature_mask": QUADRANTS},
    "GradientShap": {"baselines": BASELINES},
    "GuidedBackprop": {},
    "GuidedGradCam": {},
    "InputXGradient": {},
    "IntegratedGradients": {"n_steps": 5, "baselines": 0.5},
    "InternalInfluence": {"n_steps": 5},
    "KernelShap": {"feature_mask": QUADRANTS},
    "LRP": {},
    "LayerActivation": {},
    "LayerConductance": {"n_steps": 5},
    "LayerDeepLift": {},
    "LayerDeepLiftShap": {"baselines": BASELINES},
    "LayerFeatureAblation": {},
    "LayerGradCam": {},
    "LayerGradientShap": {"baselines": BASELINES},
    "LayerGradientXActivation": {},
    "LayerIntegratedGradients": {"n_steps": 5},
    "LayerLRP": {},
    "Lime": {"feature_mask": QUADRANTS},
    "NeuronConductance": NEURON | {"n_steps": 5},
    "NeuronDeconvolution": NEURON,
    "NeuronDeepLift": NEURON,
    "NeuronDeepLiftShap": NEURON | {"baselines": BASELINES},
    "NeuronFeatureAblation": NEURON | {"feature_mask": QUADRANTS},
    "NeuronGradient": NEURON,
    "NeuronGradientShap": NEURON | {"baselines": BASELINES},
    "NeuronGuidedBackprop": NEURON,
    "NeuronIntegratedGradients": NEURON | {"n_steps": 5},
    "Occlusion": {"sliding_window_shapes": (3, 4, 4), "strides": (3, 2, 2)},
    "Saliency": {"abs": False},
    "ShapleyValueSampling": {"feature_mask": QUADRANTS, "n_samples": 3},
    "ShapleyValues": {"feature_mask": QUADRANTS},
}


class Net(nn.Module):
    """Only of modules for which LRP has rules."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.relu, self.second = (
            nn.Conv2d(3, 5, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(5, 3, 3, 2, 1),
        )
        self.last_relu, self.head = nn.ReLU(), nn.Linear(48, 3)
        nn.init.normal_(self.head.weight)

    def forward(self, images):
        return self.head(self.last_relu(self.second(self.relu(self.first(images)))).flatten(1))


def marks(model):
    """Every attribute's name, every hook and every weight's address."""
    names = [{k: len(v) if isinstance(v, dict) else 0 for k, v in vars(m).items()} for m in model.modules()]
    return names, [(weight.data_ptr(), weight.tolist(), weight.grad) for weight in model.parameters()]


def one_by_one(method, images, call, takes_target=True):
    maps = []
    for row in range(len(images)):
        seed_globals(0, "captum", row)
        target = {"target": TARGET[row : row + 1]} if takes_target else {}
        maps.append(method.attribute(images[row : row + 1].clone(), **target, **call).detach())
    return torch.cat(maps)


@pytest.mark.parametrize("name", CALLS)
def test_each_class_gives_captums_own_result(name):
    model, images, method, sizes = Net(), toys.images(4, SIZE), getattr(captum.attr, name), []
    layered = issubclass(method, captum.attr.LayerAttribution)
    needs_layer = layered or name.startswith(("Neuron", "GuidedGradCam"))
    twin = copy.deepcopy(model)
    takes_target = name != "LayerActivation" and (name == "NeuronConductance" or "Neuron" not in name)
    expected = one_by_one(method(twin, *[twin.second] * needs_layer), images, CALLS[name], takes_target)
    if layered:
        expected = F.interpolate(expected.sum(1, keepdim=True), SIZE, mode="bilinear")

    model.register_forward_pre_hook(lambda module, args: sizes.append(len(args[0])))
    before = marks(model)
    explainer = xai.Captum(name, init={"layer": "second"} if needs_layer else None, call=CALLS[name])
    maps = xai.explain(model, images, explainer, TARGET, chunk_size=6)
    assert expected.any()
    assert_close(maps, expected, atol=1e-4, rtol=1e-3)
    assert max(sizes) <= 6
    assert marks(model) == before


def test_every_other_class_is_refused_or_wraps_another():
    classes = {name for name in captum.attr.__all__ if isinstance(getattr(captum.attr, name), type)}
    for name in classes - set(CALLS):
        with pytest.raises(ValueError, match=r"not a Captum class that|depend on its batch|needs `init"):
            xai.Captum(name)


@pytest.mark.parametrize(
    "inner", ["IntegratedGradients", captum.attr.IntegratedGradients, xai.Captum("IntegratedGradients")]
)
def test_a_noise_tunnel_wraps_a_name_a_class_or_an_explainer(inner):
    model, images, call = Net(), toys.images(4, SIZE), {"nt_samples": 3, "stdevs": 0.1, "n_steps": 4}
    expected = one_by_one(captum.attr.NoiseTunnel(captum.attr.IntegratedGradients(model)), images, call)
    explainer = xai.Captum("NoiseTunnel", init={"attribution_method": inner}, call=call)
    assert_close(xai.explain(model, images, explainer, TARGET, chunk_size=2), expected, atol=1e-5, rtol=1e-4)


def test_random_methods_are_keyed_by_seed_and_sample():
    model, images, labels = toys.cnn(), toys.images(6), toys.labels(6)
    explainer = xai.Captum("GradientShap", call={"stdevs": 0.2})
    shifts = {"same": xai.Transform(lambda x: x), "dim": xai.Transform(lambda x: x / 2)}

    def scalars(batch_size, seed=0):
        audits = [xai.AttributionDrift([explainer], seed=seed, chunk_size=batch_size)]
        return xai.evaluate(
            model, toys.loader(images, labels, batch_size=batch_size), audits, shifts
        ).scalars()

    state = torch.get_rng_state(), np.random.get_state()[1]
    first = scalars(6)
    assert first["drift/same/gradient_shap/iou"] == 1
    assert scalars(2) == pytest.approx(first, abs=1e-3)
    assert scalars(6, seed=1)["drift/dim/gradient_shap/pearson"] != first["drift/dim/gradient_shap/pearson"]
    assert torch.equal(torch.get_rng_state(), state[0]) and (np.random.get_state()[1] == state[1]).all()


def swin():
    torch.manual_seed(0)
    options = {"embed_dim": 8, "depths": [2], "num_heads": [2], "window_size": 4, "num_classes": 3}
    return timm.models.SwinTransformer(img_size=16, patch_size=2, **options).eval()


@pytest.mark.parametrize(
    ("build", "layer"),
    [
        (toys.vit, None),
        (toys.vit, "blocks.0"),
        (swin, None),
        (lambda: toys.cnn(activation=lambda: nn.ReLU(inplace=True)), "2"),
    ],
)
def test_layer_methods_get_the_right_axes(build, layer):
    model, images = build(), toys.images()
    explainer = xai.Captum("LayerGradCam", init={"layer": layer}, call={"relu_attributions": True})
    expected = xai.explain(model, images, xai.GradCAM(layer), TARGET)
    assert expected.any()
    assert_close(xai.explain(model, images, explainer, TARGET), expected, atol=1e-7, rtol=1e-3)


def test_rules_set_for_lrp_hold_for_every_sample_and_stay():
    model, images = Net(), toys.images(4, SIZE)
    model.first.rule, model.second.rule = GammaRule(), EpsilonRule(0.5)
    expected, before = captum.attr.LRP(copy.deepcopy(model)).attribute(images, TARGET), marks(model)
    assert_close(xai.explain(model, images, xai.Captum("LRP"), TARGET), expected, atol=1e-4, rtol=1e-3)
    assert marks(model) == before


def test_a_failure_inside_captum_leaves_no_mark():
    model = Net()
    model.last_relu = model.relu
    before = marks(model)
    with pytest.raises(RuntimeError, match="more than once"):
        xai.explain(model, toys.images(4, SIZE), xai.Captum("DeepLift"))
    assert marks(model) == before


def test_patches_as_features():
    model, images = toys.cnn(), toys.images()
    maps = xai.explain(model, images, xai.Captum("FeatureAblation", call={"feature_mask": "patches"}), 0)
    masked = images.clone()
    masked[:, :, 2:4, 6:8] = 0
    drop = (model(images) - model(masked))[:, 0, None, None, None]
    assert_close(maps[:, :, 2:4, 6:8], drop.expand(4, 3, 2, 2))


def test_tables_and_one_logit():
    torch.manual_seed(0)
    model, rows = nn.Linear(5, 1), torch.randn(4, 5) * 3
    for name in ("FeatureAblation", "DeepLiftShap", "ShapleyValues"):
        assert_close(xai.explain(model, rows, xai.Captum(name), 0), -rows * model.weight)
    with pytest.raises(xai.NotApplicable, match="need images"):
        xai.explain(model, rows, xai.Captum("LayerConductance"))


def test_images_with_their_channels_last():
    class Last(Net):
        def forward(self, images):
            return super().forward(images.permute(0, 3, 1, 2))

    images = toys.images(4, SIZE).permute(0, 2, 3, 1)
    call = {"sliding_window_shapes": (4, 4, 3), "strides": (2, 2, 3)}
    expected = captum.attr.Occlusion(Last()).attribute(images, target=TARGET, **call)
    assert_close(xai.explain(Last(), images, xai.Captum("Occlusion", call=call), TARGET), expected)


class Bag(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.head = nn.Embedding(20, 6, padding_idx=0), nn.Linear(6, 3)

    def forward(self, input_ids, attention_mask):
        return self.head((self.words(input_ids) * attention_mask[..., None]).sum(1))


@pytest.mark.parametrize(
    ("name", "init"),
    [("IntegratedGradients", {}), ("LayerIntegratedGradients", {"layer": "words"}), ("FeatureAblation", {})],
)
def test_text_gives_each_words_share(name, init):
    model, ids = Bag(), torch.tensor([[1, 5, 6, 7, 2], [1, 8, 2, 0, 0], [1, 9, 4, 2, 0], [1, 3, 3, 3, 2]])
    batch = {"input_ids": ids, "attention_mask": (ids > 0).long()}
    maps = xai.explain(model, batch, xai.Captum(name, init=init), 1)
    expected = model.words(ids) @ model.head.weight[1] * (ids > 2)
    assert_close(maps.sum(2) if maps.ndim == 3 else maps, expected)


def test_deterministic_methods_run_in_batches():
    model, sizes = toys.cnn(), []
    with probe_of(model, toys.images(9), xai.Calibration(chunk_size=8)) as probe:
        model.register_forward_pre_hook(lambda module, args: sizes.append(len(args[0])))
        probe.attribution(xai.Captum("DeepLift"), torch.zeros(9, dtype=torch.long))
    assert sizes == [2, 8, 8]


def test_from_yaml():
    parser = jsonargparse.ArgumentParser(exit_on_error=False)
    parser.add_argument("--explainer", type=xai.Explainer)
    text = """
    explainer:
      class_path: lightning_xai.Captum
      init_args: {method: Occlusion, call: {sliding_window_shapes: [3, 4, 4], strides: [3, 4, 4]}}
    """
    explainer = parser.instantiate(parser.parse_string(text)).explainer
    call = {"sliding_window_shapes": (3, 4, 4), "strides": (3, 4, 4)}
    assert explainer == xai.Captum(captum.attr.Occlusion, call=call)
    assert explainer.name == "occlusion"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"method": "DeepLyft"}, "one of these names: .*DeepLift"),
        ({"method": captum.attr.Saliency(Net())}, "not an instance"),
        ({"method": "Occlusion"}, 'needs `call={"sliding_window_shapes"'),
        ({"method": "IntegratedGradients", "call": {"steps": 5}}, "cannot set 'steps'.*n_steps"),
        ({"method": "DeepLift", "call": {"target": 1}}, "cannot set 'target'"),
        ({"method": "Saliency", "init": {"layer": "0"}}, "cannot set 'layer'"),
    ],
)
def test_bad_settings_fail_at_construction(arguments, message):
    with pytest.raises(ValueError, match=message):
        xai.Captum(**arguments)


@pytest.mark.parametrize(
    ("explainer", "message"),
    [
        (xai.Captum("GuidedBackprop"), "has none"),
        (xai.Captum("LayerConductance", init={"layer": "blocks.1"}), "is dead"),
        (xai.Captum("ShapleyValues"), "768 are more than its limit"),
        (xai.Captum("LayerGradientShap"), "needs 5 inputs in one model call.*`chunk_size`"),
        (xai.Captum("DeepLift", call={"baselines": toys.images()}), "shaped like one input"),
    ],
)
def test_what_cannot_work_on_this_model_is_refused(explainer, message):
    with pytest.raises(ValueError, match=message):
        xai.explain(toys.vit(), toys.images(), explainer, chunk_size=4)
