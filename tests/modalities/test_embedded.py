"""Gradients at looked-up vectors, against plain autograd on the same networks written without lookups."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import lightning_xai as xai
from tests.support import toys

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class Net(nn.Module):
    """`body(net, look, ids)` calls `look(table, ids)` for each lookup."""

    def __init__(self, body, padding_idx=None):
        super().__init__()
        torch.manual_seed(0)
        self.a, self.b = nn.Embedding(40, 4, padding_idx), nn.Embedding(40, 4)
        self.rnn, self.head, self.body = nn.GRU(4, 4), nn.Linear(4, 3), body

    def forward(self, ids):
        return self.head(self.body(self, lambda table, ids: table(input=ids), ids))

    def gradient(self, ids, tables):
        """The body is run on the tokens' own numbers, which then pick rows of a leaf."""
        leaves = {table: table(ids).detach().flatten(0, 1).requires_grad_() for table in tables}
        numbers = torch.arange(ids.numel()).view_as(ids)
        outputs = self.head(self.body(self, lambda table, at: leaves[table][at], numbers))
        found = torch.autograd.grad(outputs.amax(1).sum(), list(leaves.values()))
        return torch.cat(found, 1).view(*ids.shape, -1)


def texts(count=6, length=7, seed=0):
    return torch.randint(1, 40, (count, length), generator=torch.Generator().manual_seed(seed))


def pooled(vectors):
    return (vectors.tanh() * torch.arange(1, vectors.shape[1] + 1)[:, None]).mean(1)


def packed(net, look, ids):
    sequence = pack_padded_sequence(ids, torch.full((len(ids),), ids.shape[1]), True, enforce_sorted=False)
    return net.rnn(sequence._replace(data=look(net.a, sequence.data)))[1][0]


BODIES = {
    "plain": lambda net, look, ids: pooled(look(net.a, ids)),
    "time_first": lambda net, look, ids: net.rnn(look(net.a, ids.T.contiguous()))[1][0],
    "both_ways": lambda net, look, ids: pooled(look(net.a, ids)) * pooled(look(net.a, ids.flip(1))),
    "halves": lambda net, look, ids: pooled(look(net.a, ids[:, :3])) * pooled(look(net.a, ids[:, 3:])),
    "cut_short": lambda net, look, ids: pooled(look(net.a, ids[:, :4])),
    "step_by_step": lambda net, look, ids: pooled(torch.stack([look(net.a, one) for one in ids.T], 1)),
    "flat": lambda net, look, ids: pooled(look(net.a, ids.flatten()).view(*ids.shape, -1)),
    "packed": packed,
    "two_tables": lambda net, look, ids: pooled(look(net.a, ids) * look(net.b, ids.roll(1, 1))),
}


@pytest.mark.parametrize("body", BODIES)
def test_gradients_follow_all_of_a_tokens_paths(body):
    net, ids = Net(BODIES[body]), texts(7, 7)
    expected = net.gradient(ids, [net.a, net.b][: 1 + (body == "two_tables")])
    torch.testing.assert_close(xai.explain(net, ids, "saliency", chunk_size=3), expected.abs())


def test_a_second_text_keeps_its_own_vectors_even_where_it_is_the_same():
    class Pair(Net):
        def forward(self, input_ids, other_ids):
            return self.both(self.a(input_ids), self.a(other_ids))

        def both(self, first, second):
            return self.head(pooled(first) * pooled(second).exp())

    net, ids = Pair(None), texts()
    for other in (texts(seed=1), ids):
        leaf = net.a(ids).detach().requires_grad_()
        (expected,) = torch.autograd.grad(net.both(leaf, net.a(other)).amax(1).sum(), leaf)
        found = xai.explain(net, {"input_ids": ids, "other_ids": other}, "saliency")
        torch.testing.assert_close(found, expected.abs())


@pytest.mark.parametrize(
    "further",
    [
        lambda net, ids: net.b((7 * ids[:, 1:] + ids[:, :-1]) % 40),
        lambda net, ids: F.one_hot(ids, 40).float() @ net.b.weight,
        lambda net, ids: F.embedding(ids, net.b.weight),
    ],
    ids=["bigrams", "one_hot", "bare_weight"],
)
def test_a_path_that_cannot_be_followed_is_refused(further):
    net = Net(lambda net, look, ids: pooled(net.a(ids)) + pooled(further(net, ids)))
    with pytest.raises(xai.NotApplicable, match="miss a part"):
        xai.explain(net, texts(), "saliency")


@pytest.mark.parametrize("padding_idx", [0, None])
def test_padding_is_no_feature_without_a_mask(padding_idx):
    net = Net(lambda net, look, ids: (net.a(ids).tanh() * (ids > 0)[..., None]).sum(1), padding_idx)
    ids = texts(6, 12) * (torch.arange(12) < torch.arange(4, 10)[:, None])
    assert torch.equal(xai.explain(net, ids, "random") > 0, ids > 0)


class Coded(nn.Module):
    """Two columns of codes, then two numbers."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.tables, self.head = nn.ModuleList([nn.Embedding(5, 2), nn.Embedding(5, 3)]), nn.Linear(7, 3)

    def parts(self, x):
        return torch.cat([table(x[:, at].long()) for at, table in enumerate(self.tables)] + [x[:, 2:]], 1)

    def forward(self, x):
        return self.head(self.parts(x))


def coded_rows(count=16):
    return torch.cat([texts(count, 2) % 5, toys.images(count)[:, 0, 0, :2]], 1)


@pytest.mark.parametrize(
    ("explainer", "baseline"),
    [
        ("integrated_gradients", 0),
        ("kernel_shap", 0),
        (xai.Captum("IntegratedGradients"), 0),
        (xai.IntegratedGradients(baseline=torch.tensor([1, 2, 0.5, 0])), torch.tensor([1, 2, 0.5, 0])),
    ],
)
def test_codes_in_a_float_table_get_their_share_of_an_additive_model(explainer, baseline):
    net, x = Coded(), coded_rows()
    terms = (net.parts(x) - net.parts(torch.zeros_like(x) + baseline)) * net.head.weight[1]
    expected = torch.stack([part.sum(1) for part in terms.split([2, 3, 1, 1], 1)], 1)
    torch.testing.assert_close(xai.explain(net, x, explainer, 1), expected, atol=1e-4, rtol=1e-4)


class Beside(Coded):
    def forward(self, first, second):
        return super().forward(torch.cat([first, second], 1))


@pytest.mark.parametrize("kind", ["floats", "integers"])
def test_audits_of_codes_show_the_model_only_codes_and_pass_the_sanity_checks(kind):
    x, seen = coded_rows(), []
    net = Coded() if kind == "floats" else Beside()
    data = [(x, toys.labels(16))]
    if kind == "integers":
        data = [{"first": x[:, :2].long(), "second": x[:, 2:], "y": toys.labels(16)}]
    audits = [*xai.default_callbacks(max_samples=16), xai.SanityChecks(), xai.Faithfulness(max_samples=4)]
    report = xai.evaluate(net, data, audits, {"same": xai.Paired(data)})
    assert report.about["input"] == "table" and len(report.sections) == 6
    assert report.scalars()["drift/same/integrated_gradients/iou"] == 1
    assert report.scalars()["sanity/id/saliency/step"] > 0.8
    parts = net.parts
    net.parts = lambda x: seen.append(x[:, :2]) or parts(x)
    xai.evaluate(net, data, [xai.AttributionDrift(["lime"])], {})
    assert not (torch.cat(seen) % 1).any()


def test_an_encoder_and_a_decoder_add_up():
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.T5Config(
        vocab_size=41, d_model=8, d_kv=4, d_ff=8, num_layers=1, eos_token_id=40, decoder_start_token_id=0
    )
    model, seen = transformers.T5ForSequenceClassification(config).eval(), []
    ids = F.pad(texts(), (0, 1), value=40)
    found = xai.explain(model, {"input_ids": ids, "attention_mask": torch.ones_like(ids)}, "saliency")
    for table in {stack.embed_tokens for stack in (model.transformer.encoder, model.transformer.decoder)}:
        table.register_forward_hook(lambda table, args, vectors: seen.append(vectors))
    encoder, decoder = torch.autograd.grad(model(ids).logits.amax(1).sum(), seen)
    torch.testing.assert_close(found, (encoder + F.pad(decoder[:, 1:], (0, 0, 0, 1))).abs())
