"""A part of a model that is frozen gives the map that it would give unfrozen."""

import copy
from collections import deque

import captum.attr
import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn
from torch.utils.checkpoint import checkpoint

import lightning_xai as xai
from tests.support import toys
from tests.support.maps import TARGET, assert_same_maps


class Headed(nn.Module):
    def __init__(self, freeze):
        super().__init__()
        self.backbone, self.head, self.freeze = toys.cnn()[:-1], toys.cnn()[-1], freeze
        self.backbone.requires_grad_(freeze != "flags")

    def forward(self, images):
        with torch.set_grad_enabled(self.freeze != "no_grad" and torch.is_grad_enabled()):
            features = self.backbone(images)
        return self.head(features.detach() if self.freeze == "detach" else features)


@pytest.mark.parametrize("explainer", ["saliency", "grad_cam"])
@pytest.mark.parametrize("freeze", ["flags", "no_grad", "detach"])
def test_a_frozen_backbone_gives_the_same_map(freeze, explainer):
    model, images = Headed(freeze), toys.images()
    flags = [weight.requires_grad for weight in model.parameters()]
    expected = xai.explain(toys.cnn(), images, explainer, TARGET)
    assert_same_maps(xai.explain(model, images, explainer, TARGET), expected)
    assert [weight.requires_grad for weight in model.parameters()] == flags
    assert all(weight.grad is None for weight in model.parameters())


class Branched(nn.Module):
    """`join(model, images, cut)` combines two networks, and freezes a part with `cut`."""

    def __init__(self, join, cut):
        super().__init__()
        self.live, self.frozen, self.join, self.cut = toys.cnn(), toys.vit().requires_grad_(False), join, cut

    def forward(self, images):
        self.kept = self.join(self, images, self.cut)
        self.logged = self.kept.detach().numpy()
        return self.kept


def under_no_grad(model, images, cut):
    with torch.no_grad():
        return cut(model.frozen(images))


def rounded(x):
    return x + ((4 * x).round() / 4 - x).detach()


def shared_features(model, images, cut):
    features = model.live[:-1](images)
    return model.live[-1](features) + model.live[-1](cut(features)).square()


def projection(images):
    return torch.linspace(-0.1, 0.1, 3 * images[0].numel()).view(3, -1)


def quantised(images):
    """Each pixel becomes the nearest of three colours."""
    pixels, colours = images.movedim(1, -1), torch.eye(3)
    nearest = F.one_hot(torch.cdist(pixels, colours).argmin(-1), 3).type_as(pixels) @ colours
    return images + (nearest.movedim(-1, 1) - images).detach()


JOINS = {
    "sum": lambda m, x, cut: m.live(x) + cut(m.frozen(x)),
    "difference": lambda m, x, cut: m.live(x) - cut(m.frozen(x)),
    "further_classes": lambda m, x, cut: torch.cat([m.live(x)[:, :1], cut(m.frozen(x))[:, 1:]], 1),
    "one_network_twice": lambda m, x, cut: m.live(x) + cut(m.live(x.flip(3))),
    "estimator_inside": lambda m, x, cut: cut(m.frozen(rounded(x))),
    "shared_features": shared_features,
    "under_no_grad": under_no_grad,
    "input_cut": lambda m, x, cut: m.live(x) + m.frozen(cut(x.flip(3))),
    "cut_twice": lambda m, x, cut: m.live(x) + cut(cut(m.frozen(x)).exp()),
    "computed_weights": lambda m, x, cut: m.live(x) + cut(x.flatten(1) @ projection(x).T),
    "changed_in_place": lambda m, x, cut: m.live(x) + cut(m.frozen(x)).mul_(2),
}


@pytest.mark.parametrize("cut", [torch.Tensor.detach, lambda tensor: tensor.data])
@pytest.mark.parametrize("join", JOINS)
def test_a_detached_branch_is_in_the_map(join, cut):
    whole = Branched(JOINS[join], lambda tensor: tensor)
    whole = whole.frozen if join == "under_no_grad" else whole
    model = Branched(JOINS[join], cut)
    assert_map_of(model, whole)
    assert not model.kept.requires_grad


@pytest.mark.parametrize(
    "estimator",
    [
        rounded,
        quantised,
        lambda x: x + ((x @ torch.eye(x.shape[-1])).round() @ torch.eye(x.shape[-1]) - x).detach(),
        lambda x: x.round() - x.detach() + x,
        lambda x: x + 0.5 * (x.round() - x).clone().detach().view_as(x),
        lambda x: x + (x.round() - x).masked_fill(x > 0.9, 0).detach(),
    ],
)
def test_a_straight_through_estimator_keeps_its_gradient(estimator):
    def join(model, images, cut):
        return model.live(images) + cut(model.frozen(estimator(images)))

    assert_map_of(Branched(join, torch.detach), Branched(join, lambda tensor: tensor))


def assert_map_of(model, whole):
    expected = captum.attr.Saliency(whole).attribute(toys.images().requires_grad_(), TARGET)
    assert_same_maps(xai.explain(model, toys.images(), "saliency", TARGET), expected)


@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize(
    "cut", [torch.tensor, lambda x: x.clone().detach_(), lambda x: x.detach().requires_grad_(False)]
)
def test_other_ways_to_detach_a_branch(cut):
    assert_map_of(Branched(JOINS["sum"], cut), Branched(JOINS["sum"], lambda tensor: tensor))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("join", ["sum", "under_no_grad"])
def test_a_frozen_torchscript_branch_is_in_the_map(join):
    model, whole = Branched(JOINS[join], torch.detach), Branched(JOINS["sum"], lambda tensor: tensor)
    model.frozen, whole.frozen = torch.jit.trace(toys.cnn(), toys.images()), toys.cnn()
    assert_map_of(model, whole if join == "sum" else whole.frozen)


def test_one_helper_may_detach_for_an_estimator_and_for_a_branch():
    def stop(tensor):
        return tensor.detach()

    def join(model, x, cut):
        return model.live(x + stop(x.round() - x)) + cut(model.frozen(x))

    assert_map_of(Branched(join, stop), Branched(join, lambda tensor: tensor))


def test_what_a_model_keeps_of_a_detached_branch_stays_out_of_the_graph():
    def join(model, images, cut):
        branch = cut(model.frozen(images))
        model.means[0].lerp_(branch.mean(), 0.1)
        model.total += branch.numpy().sum() + branch.sum()
        model.seen.append(branch)
        return model.live(images) + branch - 0 * model.means[0]

    model = Branched(join, torch.detach)
    model.register_buffer("means", torch.zeros(2))
    model.total, model.seen = torch.tensor(0.0), [waiting := torch.ones(1, requires_grad=True) * 2]
    assert_map_of(model, Branched(JOINS["sum"], lambda tensor: tensor))
    assert model.means.tolist() == [0, 0]
    assert model.seen[0] is waiting
    assert not any(tensor.requires_grad for tensor in (model.means, model.total, *model.seen[1:]))


def test_what_a_hook_logs_with_detach_has_no_graph_afterwards():
    seen = deque()

    def log(layer, args, output):
        seen.extend([output.detach(), output.detach().flatten(1)[:, :2], *output.detach().max(1)])

    for join in (JOINS["sum"], lambda model, images, cut: model.live(images)):
        model = Branched(join, torch.detach)
        for layer in (model.live[0], model.frozen):
            layer.register_forward_hook(log)
        xai.explain(model, toys.images(), "saliency", TARGET)
        assert seen
        assert not any(tensor.requires_grad for tensor in seen)


def test_a_detach_is_still_known_once_python_has_specialised_its_caller():
    def join(model, images, cut):
        return model.live(images) + sum(cut(net(images)) for net in [model.frozen])

    images, target = toys.images().repeat(6, 1, 1, 1), TARGET.repeat(6)
    found = xai.explain(Branched(join, torch.detach), images, "saliency", target, chunk_size=1)
    assert_same_maps(found, xai.explain(Branched(join, lambda tensor: tensor), images, "saliency", target))


def test_an_estimator_may_hold_a_layer_and_a_scale_from_the_data():
    def join(model, images, cut):
        scale = images.abs().amax((1, 2, 3), keepdim=True) / 127
        exact, coarse = model.frozen(images), model.frozen((images / scale).round() * scale)
        return exact + (coarse - exact).detach()

    model = Branched(join, torch.detach)
    assert_map_of(model, model.frozen)


def test_a_users_function_named_round_passes_its_gradient():
    class Round(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x.round())
        backward = staticmethod(lambda context, gradient: gradient)

    def join(model, images, cut):
        return model.live(images) + cut(model.frozen(Round.apply(images)))

    assert_map_of(Branched(join, torch.detach), Branched(join, lambda tensor: tensor))


@pytest.mark.parametrize("freeze", [torch.no_grad(), lambda net: lambda images: net(images).detach()])
def test_frozen_features_may_be_normalised_in_place(freeze):
    def in_place(model, images, cut):
        features = freeze(model.frozen)(images)
        features /= features.norm(dim=1, keepdim=True)
        return model.live(images) + features

    whole = Branched(lambda model, images, cut: model.live(images) + F.normalize(model.frozen(images)), None)
    assert_map_of(Branched(in_place, None), whole)


def test_what_only_a_tensor_without_a_graph_allows():
    def join(model, images, cut):
        branch = cut(model.frozen(images))
        model.copied = copy.deepcopy(branch)
        branch.requires_grad = False
        with torch.no_grad():
            torch.clamp(model.live[0].weight, -9, 9, out=model.live[0].weight)
        return model.live(images) + branch

    assert_map_of(Branched(join, torch.detach), Branched(JOINS["sum"], lambda tensor: tensor))


def test_an_estimator_written_with_no_grad_keeps_its_gradient():
    def join(model, images, cut):
        with torch.no_grad():
            step = (4 * images).round() / 4 - images
        return model.live(images) + model.frozen(images + step)

    assert_map_of(Branched(join, None), Branched(join, None))


def test_a_hard_gumbel_softmax_keeps_its_gradient():
    def join(model, images, cut):
        soft = (4 * images).softmax(1)
        hard = torch.zeros_like(soft).scatter_(1, soft.argmax(1, keepdim=True), 1)
        return model.live(hard - soft.detach() + soft) + cut(model.frozen(images))

    assert_map_of(Branched(join, torch.detach), Branched(join, lambda tensor: tensor))


@pytest.mark.parametrize("levels", [2, 16, 256])
def test_many_estimators_in_a_row_beside_a_detached_branch(levels):
    def join(model, images, cut):
        hidden = images
        for layer in model.live[:-1]:
            hidden = layer(hidden)
            hidden = hidden + ((hidden * 8 * levels).round() / (8 * levels) - hidden).detach()
        return model.live[-1](hidden) + cut(model.frozen(images))

    assert_map_of(Branched(join, torch.detach), Branched(join, lambda tensor: tensor))


def standardised(x):
    return (x - x.mean((1, 2, 3), keepdim=True).detach()) / x.std((1, 2, 3), keepdim=True).detach()


def stable_logits(model, x):
    logits = model.live(x)
    with torch.no_grad():
        least = logits.amin(1, keepdim=True)
    return logits - logits.amax(1, keepdim=True).detach() + least


@pytest.mark.parametrize(
    "plain",
    [
        stable_logits,
        lambda model, x: model.live(standardised(x)),
        lambda model, x: model.live(x + (x.clamp(0.4, 0.6) - x).detach()),
        lambda model, x: model.live(x) + model.live(quantised(x)),
    ],
)
def test_a_cut_that_cuts_off_no_layer_stays_also_beside_a_frozen_branch(plain):
    assert_map_of(*[Branched(lambda model, x, cut: plain(model, x), None)] * 2)

    def join(model, images, cut):
        return plain(model, images) + cut(model.frozen(images) - 1)

    assert_map_of(Branched(join, torch.detach), Branched(join, lambda tensor: tensor))


def test_no_grad_may_serve_an_estimator_and_a_deep_branch_in_one_model():
    torch.manual_seed(0)
    deep = torchvision.models.resnet18(num_classes=3).eval()

    def join(model, images, freeze):
        with torch.no_grad():
            step = (4 * images).round() / 4 - images
        with torch.set_grad_enabled(not freeze):
            branch = deep(images)
        return model.live(images + step) + branch

    assert_map_of(Branched(join, True), Branched(join, False))


def test_a_model_with_no_layers_may_be_frozen_as_a_whole():
    found = Branched(lambda model, x, cut: cut(x.square().sum((2, 3))), torch.detach)
    assert_map_of(found, Branched(found.join, lambda tensor: tensor))


@pytest.mark.parametrize("explainer", ["saliency", xai.GradCAM("0.2"), xai.IntegratedGradients(4)])
def test_reentrant_checkpoints_in_a_row_with_the_last_giving_the_output(explainer):
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            x = checkpoint(self[0][:3], x, use_reentrant=True).relu_()
            return checkpoint(self[0][4:], x, use_reentrant=True)

    expected = xai.explain(nn.Sequential(toys.cnn()), toys.images(), explainer, TARGET)
    assert_same_maps(xai.explain(Checkpointed(toys.cnn()), toys.images(), explainer, TARGET), expected)
