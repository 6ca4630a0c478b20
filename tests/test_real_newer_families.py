"""The published weights of the newer families, against transformers as it runs here."""

import numpy as np
import pytest
import transformers

from bert_blocks.config.presets import PRESETS
from keras_bert_blocks import TokenizerLayer, build_bert
from tests.helpers import assert_close
from tests.make_references import PAIRS, corpus
from tests.reference import run_torch

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*(truncated|no pooler)")]


# In a long text, ModernBERT magnifies rounding at a few tokens. There transformers differs from
# itself in float64 by up to 2e-3 of the largest value, so no float32 result can be held to 1e-4.
@pytest.mark.parametrize(
    ("preset", "length", "worst_token"),
    [("modernbert-base", 2000, 2e-3), ("all-mpnet-base", 512, 1e-4)],
)
def test_ids_and_last_hidden_states(preset, length, worst_token):
    name = PRESETS[preset].repository
    model = build_bert(preset, max_length=length)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    theirs = transformers.AutoModel.from_pretrained(name)
    long = " ".join(f"On day {n} the ferry left {n % 7} minutes late." for n in range(300))
    texts = [*corpus("awkward"), long]
    ids = tokenizer(texts, truncation=True, max_length=length)["input_ids"]
    assert [each.token_ids.tolist() for each in model.tokenizer.encode(texts)] == ids
    assert len(ids[-1]) == length
    assert (
        model.tokenizer(PAIRS)["token_ids"].tolist() == tokenizer(PAIRS, padding=True)["input_ids"]
    )
    in_graph = TokenizerLayer(model.tokenizer)(np.array(texts[:-1], object))
    assert_close(in_graph["token_ids"], model.tokenizer(texts[:-1])["token_ids"], 0)

    order, errors = np.argsort(list(map(len, ids))), {}
    for rows in [*np.array_split(order[:-4], 8), *order[-4:, None]]:
        inputs = dict(tokenizer.pad({"input_ids": [ids[row] for row in rows]}, return_tensors="np"))
        expected = run_torch(theirs, inputs).last_hidden_state.numpy()
        found = model.predict([texts[row] for row in rows], verbose=0)["sequence_output"]
        for row, ours, wanted in zip(rows, found, expected, strict=True):
            ours, wanted = ours[: len(ids[row])], wanted[: len(ids[row])]
            errors[texts[row]] = np.abs(ours - wanted).max(axis=1) / np.abs(wanted).max()
    in_long = errors.pop(long)
    print(
        f"{preset}: {max(map(max, errors.values())):.1e}, and {in_long.max():.1e} in the long text"
    )
    assert [text for text, each in errors.items() if not each.max() < 1e-4] == []
    assert np.quantile(in_long, 0.99) < 1e-4
    assert in_long.max() < worst_token
