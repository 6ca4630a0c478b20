"""What an automatic fit does because the examples are few: it varies them, and keeps the table."""

import dataclasses

import keras
import numpy as np
import pytest

from bert_blocks.batches.rows import MemoryBatcher
from keras_bert_blocks.models.auto import auto_fit
from keras_bert_blocks.models.auto.plan import Plan
from tests.helpers import assert_close, examples, tiny_model


@pytest.fixture(autouse=True)
def short(monkeypatch):
    monkeypatch.setattr(auto_fit, "make_plan", lambda *_: Plan(2, 8, 0.002))


def table(model):
    return model.encoder.embeddings.token_embedding.embeddings


def passes(model, texts, targets, count=3):
    source = dataclasses.replace(model.data_source, varies=True)
    rows = source.rows(source.columns(texts, targets, None), "fit", None, False)
    batcher = MemoryBatcher(rows, "given", len(texts), None)
    return rows, [next(batcher.one_pass(number)).rows for number in (0, *range(count - 1))]


def test_each_pass_has_other_slips_and_the_same_targets():
    rows, varied = passes(tiny_model(num_layers=1), *examples("classification", 40))
    first, again, second = ([e.token_ids.tolist() for e in each.encodings] for each in varied)
    assert first == again != second
    changed = sum(a != b.token_ids.tolist() for a, b in zip(first, rows.encodings, strict=True))
    assert 5 < changed < 35
    assert_close(varied[2].targets, rows.targets, 0)


def test_slips_add_no_windows_no_width_and_no_warning(recwarn):
    model = tiny_model(num_layers=1, max_length=12, long_text="windows")
    texts = [" ".join(["great"] * count) for count in range(1, 30)]
    rows, varied = passes(model, texts, ["positive"] * len(texts))
    for each in varied:
        assert each.owners.tolist() == rows.owners.tolist()
        assert each.lengths.max() <= each.static_width == rows.static_width
    assert not recwarn.list


@pytest.mark.slow
def test_the_table_stays_costs_the_optimizer_nothing_and_can_be_trained_later(tmp_path, recwarn):
    model, data = tiny_model("regression", num_layers=1), examples("regression", 16)
    model.fit_record.from_scratch, before = False, table(model).numpy()
    model.fit(*data, epochs="auto", verbose=0)
    assert_close(table(model), before, 0)
    assert before.shape not in [tuple(each.shape) for each in model.optimizer.variables]

    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert_close(loaded.optimizer.variables, model.optimizer.variables, 0)
    loaded.fit(*data, verbose=0)
    assert not np.array_equal(table(loaded).numpy(), before)
    assert not [each for each in recwarn.list if "optimizer" in str(each.message)]
