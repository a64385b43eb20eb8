"""Write made-up reviews, tokenised for DistilBERT, whose phrasing often misleads an SST-2 model: OUT.npz"""

import itertools
import sys

import numpy as np
from transformers import AutoTokenizer

THINGS = ["film", "plot", "acting", "ending", "score", "script", "cast", "pace"]
WORDS = [["dull", "awful", "clumsy", "tedious", "lazy"], ["superb", "moving", "clever", "charming", "fresh"]]
# Each of these means the opposite of its adjective.
FORMS = ["only a fool would call the {} {}", "they told me the {} was {}, and they lied", "the {}, {}? hardly"]

texts, labels = [], []
for thing, form, good in itertools.product(THINGS, FORMS, (0, 1)):
    texts += [form.format(thing, word) for word in WORDS[good]]
    labels += [1 - good] * len(WORDS[good])
tokenizer = AutoTokenizer.from_pretrained("distilbert/distilbert-base-uncased-finetuned-sst-2-english")
tokens = tokenizer(texts, padding="max_length", max_length=64, return_tensors="np")
np.savez(sys.argv[1], input_ids=tokens["input_ids"], attention_mask=tokens["attention_mask"], y=labels)
