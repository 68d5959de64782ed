"""The default audits on DistilBERT and real review sentences, for docs/text.md.

python benchmarks/text.py --data DATA [--texts 200]
"""

import argparse
import random
from pathlib import Path

import pandas as pd
from torch.utils.data import DataLoader
from transformers import AutoModelForSequenceClassification, AutoTokenizer, DataCollatorWithPadding

import lightning_xai as xai

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def with_typos(text, draw):
    words = text.split()
    long = [at for at, word in enumerate(words) if len(word) > 3]
    for at in draw.sample(long, min(2, len(long))):
        word = words[at]
        words[at] = word[0] + word[2] + word[1] + word[3:]
    return " ".join(words)


def with_gaps(text, draw):
    words = text.split()
    dropped = draw.sample(range(len(words)), 2)
    return " ".join(word for at, word in enumerate(words) if at not in dropped)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds review_sentences.parquet")
    parser.add_argument("--texts", type=int, default=200)
    options = parser.parse_args()
    reviews = pd.read_parquet(options.data / "review_sentences.parquet")
    reviews = reviews[reviews.text.str.split().str.len().between(8, 20)].sample(options.texts, random_state=0)
    tokenizer, draw = AutoTokenizer.from_pretrained(MODEL), random.Random(0)

    def loader(texts):
        rows = [{**tokenizer(text), "label": label} for text, label in zip(texts, reviews.label, strict=True)]
        return DataLoader(rows, batch_size=16, collate_fn=DataCollatorWithPadding(tokenizer))

    shifts = {
        name: xai.Paired(loader([shift(text, draw) for text in reviews.text]))
        for name, shift in {"typos": with_typos, "dropped": with_gaps}.items()
    }
    model = AutoModelForSequenceClassification.from_pretrained(MODEL)
    print(xai.evaluate(model, loader(reviews.text), xai.default_callbacks(), shifts))


if __name__ == "__main__":
    main()
