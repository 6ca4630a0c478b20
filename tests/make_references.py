"""Writes what transformers gives for the real checkpoints: `python -m tests.make_references DATA`.

It also prints the largest difference from this package over the whole of every hidden state,
of which the file keeps only a few columns. ALBERT is given its trained masked-token bias.
"""

import hashlib
import json
import sys
import warnings
from pathlib import Path

import numpy as np
import safetensors

from bert_blocks.config.presets import PRESETS
from bert_blocks.storage.hub import Repository
from keras_bert_blocks import build_bert
from tests.helpers import FIXTURES, to_numpy

PATH = FIXTURES / "references.json"
CHECKPOINTS = [
    "albert-base",
    "bert-base",
    "bert-base-chinese",
    "roberta-base",
    "xlm-roberta-base",
    "distilbert-base",
]
PAIRS = [("Is it far?", "No, 北京 is two hours by train."), ("Yes.", "Thanks!")]
MASKED = "The capital of France is [MASK]."
COLUMNS = [0, 308, 767]  # 308 is where BERT's largest values are.


def corpus(name, data_dir=None):
    if name == "awkward":
        return json.loads((FIXTURES / "awkward_strings.json").read_text())
    articles = json.loads((data_dir / "xquad" / f"{name}.json").read_text())["data"]
    paragraphs = [paragraph for article in articles for paragraph in article["paragraphs"]]
    return [text for p in paragraphs for text in [p["context"], *(q["question"] for q in p["qas"])]]


def digest(id_lists):
    return hashlib.sha256(json.dumps(id_lists).encode()).hexdigest()[:16]


def hidden_states(model):
    """`[layers + 1, real tokens, H]`."""
    inputs = model.tokenizer(PAIRS)
    states = to_numpy(model.encoder(inputs, return_hidden_states=True)["hidden_states"])
    return np.stack(states)[:, inputs["padding_mask"] > 0]


def reference(preset, data_dir):
    import torch
    import transformers

    torch.set_grad_enabled(False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(PRESETS[preset].repository)
    model = transformers.AutoModelForMaskedLM.from_pretrained(PRESETS[preset].repository)
    if preset == "albert-base":  # transformers takes the copy of this bias that holds zeros.
        with safetensors.safe_open(Repository(preset).find("model.safetensors"), "pt") as file:
            model.predictions.decoder.bias.copy_(file.get_tensor("predictions.bias"))
    inputs = tokenizer(
        PAIRS,
        padding=True,
        return_tensors="pt",
        return_token_type_ids=model.config.model_type in ("bert", "albert"),
    )
    states = torch.stack(model(**inputs, output_hidden_states=True).hidden_states)
    states = states[:, inputs["attention_mask"] > 0].numpy()
    masked = tokenizer(MASKED.replace("[MASK]", tokenizer.mask_token), return_tensors="pt")
    best = (
        model(**masked).logits[masked["input_ids"] == tokenizer.mask_token_id][0].softmax(0).topk(5)
    )
    difference = np.abs(hidden_states(build_bert(preset)) - states).max()
    print(f"{preset}: largest difference {difference:.1e}", flush=True)
    return {
        "hidden_states": states[::2, :, COLUMNS].astype(float).round(6).tolist(),
        "top_five": best.indices.tolist(),
        "probabilities": best.values.tolist(),
        "ids": {
            name: digest(tokenizer(corpus(name, data_dir))["input_ids"])
            for name in ("awkward", "en", "zh")
        },
    }


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    PATH.write_text(json.dumps({name: reference(name, Path(sys.argv[1])) for name in CHECKPOINTS}))
