import itertools

import lightning as L
import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import lightning_xai as xai
from lightning_xai.modalities import Text

transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")

START, PAD, END, UNKNOWN = range(4)
VOCABULARY = ["<s>", "<pad>", "</s>", "<unk>", *(f"w{number}" for number in range(20))]
SIZES = {"vocab_size": len(VOCABULARY), "pad_token_id": PAD, "initializer_range": 0.5}
BLOCKS = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
BOTH = pytest.mark.parametrize("kind", ["distilbert", "roberta"])


def tokenizer(side="right"):
    core = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({w: i for i, w in enumerate(VOCABULARY)}, "<unk>")
    )
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    core.post_processor = tokenizers.processors.RobertaProcessing(("</s>", END), ("<s>", START))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        padding_side=side,
        model_input_names=["input_ids", "attention_mask"],
        **dict(zip(["cls_token", "pad_token", "sep_token", "unk_token"], VOCABULARY, strict=False)),
    )


def classifier(kind):
    torch.manual_seed(1)
    config = {
        "distilbert": lambda: transformers.DistilBertConfig(
            dim=16, n_layers=1, n_heads=2, hidden_dim=16, **SIZES
        ),
        "roberta": lambda: transformers.RobertaConfig(**BLOCKS, **SIZES),
        "llama": lambda: transformers.LlamaConfig(**BLOCKS, **SIZES),
    }[kind]()
    model = transformers.AutoModelForSequenceClassification.from_config(config).eval()
    if kind != "llama":
        # An untrained head gives nearly every text one class, which would make every rate 1.
        head = model.classifier if kind == "distilbert" else model.classifier.out_proj
        head.bias.data -= (
            model(**tokenizer()(sentences(), padding=True, return_tensors="pt")).logits.mean(0).data
        )
    return model


def sentences(count=24, seed=0):
    rng = np.random.default_rng(seed)
    return [" ".join(rng.choice(VOCABULARY[4:], rng.integers(5, 12), replace=False)) for _ in range(count)]


def dropped(texts):
    return [" ".join(word for place, word in enumerate(text.split()) if place != 1) for text in texts]


def loader(texts, pairs=None, batch_size=5, side="right", **padding):
    tokenise = tokenizer(side)
    rows = [{**tokenise(text, pairs and pairs[i]), "label": i % 2} for i, text in enumerate(texts)]
    return DataLoader(rows, batch_size, collate_fn=transformers.DataCollatorWithPadding(tokenise, **padding))


def audited(model, arrange=lambda batches: batches, explainers=None, **options):
    texts = sentences()
    audits = [
        xai.AttributionDrift(explainers),
        xai.Calibration(),
        xai.SoftStability(explainers, max_samples=4),
        xai.SurrogateFidelity(),
    ]
    shifts = {"dropped": xai.Paired(arrange(loader(dropped(texts), **options)))}
    return xai.evaluate(model, arrange(loader(texts, **options)), audits, shifts=shifts)


@BOTH
def test_all_four_audits_do_not_depend_on_batching(kind):
    model, explainers = classifier(kind), ["saliency", "integrated_gradients", xai.KernelShap(32)]
    dynamic = audited(model, explainers=explainers).scalars()
    keys = ["drift/dropped/saliency/iou", "calibration/dropped/ece", "fidelity/dropped/agreement"]
    assert {*keys, "stability/dropped/kernel_shap/rate_r4"} <= set(dynamic)
    assert 0 < dynamic["drift/dropped/saliency/iou"] < 1
    fixed = audited(model, explainers=explainers, batch_size=7, padding="max_length", max_length=20)
    assert fixed.scalars() == pytest.approx(dynamic, abs=1e-3)
    # A list has no tokenizer to find, and its batches differ in width.
    listed = audited(model, list, explainers, batch_size=2)
    assert listed.scalars() == pytest.approx(dynamic, abs=1e-3)


def test_left_padding_gives_the_same_results_where_the_model_bears_it():
    model, explainers = classifier("llama"), ["saliency", xai.Lime(32)]
    left = audited(model, explainers=explainers, side="left")
    assert left.scalars() == pytest.approx(audited(model, explainers=explainers).scalars(), abs=1e-3)
    assert not left.notes


@BOTH
def test_left_padding_that_changes_the_model_is_pointed_out(kind):
    with pytest.warns(UserWarning, match="padded on the left"):
        xai.evaluate(classifier(kind), loader(sentences(4), side="left"), [xai.SoftStability()], shifts={})


class Sentiment(L.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, **inputs):
        return self.model(**inputs)

    def validation_step(self, batch):
        self.log("val_loss", self(**batch).loss, batch_size=len(batch["labels"]))


@BOTH
def test_a_trainer_gives_what_evaluate_gives(kind, no_page):
    texts, model = sentences(), classifier(kind)
    shifts = {"dropped": xai.Paired(loader(dropped(texts)))}
    expected = xai.evaluate(model, loader(texts), xai.default_callbacks(shifts=shifts)).scalars()
    callbacks = xai.default_callbacks(shifts=shifts)
    trainer = L.Trainer(accelerator="cpu", callbacks=callbacks, logger=False, enable_progress_bar=False)
    trainer.validate(Sentiment(model), loader(texts), verbose=False)
    assert {key.split("/")[0] for key in expected} == {"drift", "calibration", "stability", "fidelity"}
    assert {key: float(trainer.callback_metrics[f"val_{key}"]) for key in expected} == pytest.approx(
        expected, abs=1e-5
    )


@BOTH
@pytest.mark.parametrize("arrange", [lambda batches: batches, list], ids=["tokenizer", "no tokenizer"])
@pytest.mark.filterwarnings("ignore:The texts are padded on the left")
@pytest.mark.parametrize("side", ["right", "left"])
def test_padding_and_special_tokens_of_pairs_are_never_masked_or_revealed(kind, arrange, side):
    model, seen = classifier(kind), []
    model.register_forward_pre_hook(lambda _, args, named: seen.append(named), with_kwargs=True)
    batches = arrange(loader(sentences(3), sentences(3, seed=1), side=side))
    audit = xai.SoftStability(["saliency", xai.Lime(16)], radii=[1], smoothing=0.5, votes=3, mus=0.5)
    report = xai.evaluate(model, batches, [audit], shifts={})
    ids, mask = (torch.cat([call[key].flatten() for call in seen]) for key in ("input_ids", "attention_mask"))
    assert mask[(ids == START) | (ids == END)].all() and not mask[ids == PAD].any()
    assert not mask[ids > UNKNOWN].all()
    # A quarter of the words is selected, and radius 1 lists the empty set and each other word.
    words = np.array(
        [len(f"{a} {b}".split()) for a, b in zip(sentences(3), sentences(3, seed=1), strict=True)]
    )
    draws = report.samples.query("explainer == 'random' and stat == 'draws_r1'").sort_values("index")["value"]
    assert draws.tolist() == (1 + words - (words / 4 + 0.5).astype(int)).tolist()


@BOTH
def test_certify_against_brute_force(kind):
    model, batch = classifier(kind), tokenizer()(sentences(8), padding=True, return_tensors="pt")
    selected = (torch.arange(batch["input_ids"].shape[1]) < 3).expand(8, -1)
    found = xai.certify(model, batch, selected, [2], sampling="fixed")
    for row, (ids, mask) in enumerate(zip(batch["input_ids"], batch["attention_mask"], strict=True)):
        ids = ids[mask == 1]
        free = range(3, len(ids) - 1)
        sets = [added for size in range(3) for added in itertools.combinations(free, size)]
        masks = torch.tensor([[i not in free or i in added for i in range(len(ids))] for added in sets])
        classes = model(ids.expand(len(sets), -1), masks.long()).logits.argmax(1)
        assert found.rate[row, 0] == pytest.approx(float((classes == classes[0]).float().mean()))
    assert found.exact.all() and found.rate.min() < 1


@pytest.mark.parametrize("explainer", ["lime", "kernel_shap", "random"])
def test_only_words_get_an_attribution(explainer):
    batch = tokenizer()(["w1 w2 w3 w4", "w5 unheard", ""], padding=True, return_tensors="pt")
    maps = xai.explain(classifier("roberta"), batch, explainer)
    assert not maps[batch["input_ids"] < UNKNOWN].any() and maps[:2].any(1).all()


def test_twins_are_aligned_by_content():
    def inputs(*ids):
        return xai.Inputs({"input_ids": torch.tensor([ids]), "attention_mask": torch.tensor([ids]) != PAD})

    # 5 is dropped, 7 becomes 17, and 9 breaks into two pieces.
    clean, twin = inputs(0, 4, 5, 6, 7, 8, 9, 10, 2, 1), inputs(1, 1, 0, 4, 6, 17, 8, 18, 19, 10, 2)
    aligned, shared = Text(clean).align(clean, clean.values.float(), twin, twin.values.float())
    assert clean.values[shared].tolist() == [4, 6, 7, 8, 10] and aligned[shared].tolist() == [4, 6, 17, 8, 10]


def test_empty_and_one_word_texts_are_counted_not_scored():
    audits = [xai.AttributionDrift(["saliency"]), xai.SoftStability(["kernel_shap"])]
    data = loader(["", "w1", *sentences(3)])
    scalars = xai.evaluate(classifier("roberta"), data, audits, shifts={"same": xai.Paired(data)}).scalars()
    assert scalars["drift/same/saliency/degenerate"] == scalars["stability/id/kernel_shap/degenerate"] == 2
    assert scalars["drift/same/saliency/iou"] == 1


def test_the_smoothed_wrapper_spares_special_tokens_and_ignores_padding():
    model, texts, seen = classifier("llama"), sentences(4), []
    model.register_forward_pre_hook(lambda _, args, named: seen.append(named), with_kwargs=True)
    smoothed = xai.Smoothed(model, 0.5, votes=8)
    alone = torch.cat([smoothed(**tokenizer()(text, return_tensors="pt")) for text in texts])
    for side in ("left", "right"):
        batch = tokenizer(side)(texts, padding=True, return_tensors="pt")
        assert torch.equal(smoothed(batch["input_ids"], attention_mask=batch["attention_mask"]), alone)
    assert all(call["attention_mask"][(call["input_ids"] == END)].all() for call in seen)
    assert ((alone > 0) & (alone < 1)).any()


def test_what_has_no_meaning_for_text_is_said_at_set_up():
    model, data = classifier("distilbert"), loader(sentences(4))

    class Deaf(nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, input_ids, attention_mask):
            return self.model(input_ids)

    with pytest.raises(xai.NotApplicable, match="ignores `attention_mask`"):
        xai.evaluate(Deaf(), data, [xai.SoftStability()], shifts={})
    with pytest.raises(xai.NotApplicable, match="image"):
        xai.evaluate(model, data, [xai.AttributionDrift(["grad_cam"])], shifts={})
    with pytest.raises(ValueError, match="needs images"):
        xai.evaluate(model, data, [xai.Calibration()], shifts={"noise": xai.Corruption("gaussian_noise", 1)})
    with pytest.warns(UserWarning, match="needs twins"):
        xai.evaluate(model, data, [xai.AttributionDrift()], shifts={"other": xai.Unpaired(data)})


def test_a_decoder_reads_streamed_batches_of_different_widths():
    model, texts = classifier("llama"), sentences(6)
    batches = [dict(tokenizer()([text], return_tensors="pt")) for text in texts]
    expected = torch.cat([model(**batch).logits for batch in batches]).softmax(1).amax(1).mean().item()
    found = xai.evaluate(model, batches, [xai.Calibration()], {}).scalars()
    assert found["calibration/id/confidence"] == pytest.approx(expected, abs=1e-5)


def test_a_model_that_takes_ids_or_a_mapping_is_given_the_mask():
    class Either(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.net = classifier("distilbert")

        def forward(self, inputs):
            return self.net(**inputs) if isinstance(inputs, dict) else self.net(inputs)

    model, data = Either(), loader(sentences(6))
    wrapped, bare = (xai.evaluate(m, data, [xai.Calibration()], {}).scalars() for m in (model, model.net))
    assert wrapped == bare
