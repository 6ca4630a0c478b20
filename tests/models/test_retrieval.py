import functools
import json

import numpy as np
import pytest
import tensorflow as tf
from sklearn import metrics

from bert_blocks.batches.rows import GlobalBatch
from bert_blocks.cli.commands import main
from bert_blocks.reading import read_examples
from bert_blocks.tasks.shared import retrieval
from tests.helpers import tiny_model

TRIPLES = [("good", "great film", "dull"), ("ann", "bob lives", "rome"), ("bad", "dull", "good")]


@functools.cache
def embedder():
    return tiny_model("embedding", num_layers=1, dropout=0)


def loss_among(*contests):
    """Each contest is a query, its passage, and the passage's rivals."""
    losses = []
    for query, *passages in contests:
        logits = 20 * embedder().embed(passages) @ embedder().embed(query)
        losses.append(np.log(np.exp(logits).sum()) - logits[0])
    return pytest.approx(np.mean(losses), abs=1e-4)


def test_a_query_meets_every_distinct_passage_that_is_not_known_to_match_it():
    rows = [("a", "good", ["bad", "dull"]), ("b", "GOOD", "bad"), ("a", "film"), ("c", "b", None)]
    assert embedder().evaluate(rows, verbose=0) == loss_among(
        ("a", "good", "b", "bad", "dull"),
        ("b", "good", "film", "bad", "dull"),
        ("a", "film", "b", "bad", "dull"),
        ("c", "b", "good", "film", "bad", "dull"),
    )
    assert embedder().evaluate([("a", "film"), ("b", "film")], verbose=0) == pytest.approx(0)


def test_a_static_share_of_a_batch_has_the_same_contest():
    rows = embedder().text_task.rows([*TRIPLES, ("a", "dull")], None, None, None, "fit")
    whole = GlobalBatch(rows, np.arange(4))
    shared = whole._replace(size=2, replica_count=2)
    shared = shared._replace(grid=rows.roomy_grid(shared))
    batches = rows.collate(np.arange(4), whole), rows.collate(np.array([2, 3]), shared)
    full, share = (np.asarray(embedder()(batch.x)) for batch in batches)
    assert (full.shape, share.shape) == ((4, 5), (2, 8))
    np.testing.assert_allclose(share[:, :5], full[2:], atol=1e-4)
    assert (share[:, 5:] == -1e4).all()
    assert batches[1].y.tolist() == [2, 2]


def test_negatives_come_in_any_container():
    import datasets
    import pandas

    columns = dict(
        zip(("anchor", "positive", "negative"), map(list, zip(*TRIPLES, strict=True)), strict=True)
    )
    expected = embedder().evaluate(TRIPLES, verbose=0)
    for data in (
        iter(TRIPLES),
        pandas.DataFrame(columns),
        datasets.Dataset.from_dict(columns),
        tf.data.Dataset.from_tensor_slices(tuple(columns.values())),
    ):
        assert embedder().evaluate(data, verbose=0) == pytest.approx(expected, abs=1e-5)


def test_a_files_pairs_bring_their_negatives_only_where_they_are_of_use(tmp_path):
    (tmp_path / "d.csv").write_text("\n".join(["query,passage,negative", *map(",".join, TRIPLES)]))
    read, pairs, model = read_examples(tmp_path / "d.csv"), [x[:2] for x in TRIPLES], embedder()
    losses = [model.evaluate(x, verbose=0) for x in (TRIPLES, read, read.inputs[::-1], pairs)]
    assert losses[1:3] == pytest.approx([losses[0]] * 2, abs=1e-5)
    assert losses[3] < losses[0]
    assert model.report(read) == model.report(TRIPLES)
    assert model.report(read.inputs, [0, 1, 0.5]) == model.report(pairs, [0, 1, 0.5])
    np.testing.assert_array_equal(model.predict(read, verbose=0), model.predict(pairs, verbose=0))


@pytest.mark.slow
def test_training_puts_passages_above_their_negatives():
    model = tiny_model("embedding", num_layers=1, dropout=0)
    rows = [("good film", "bad plot", "good film !"), ("ann lives", "rome", "ann lives ?")]
    assert model.report(rows)["recall@1"] == 0
    model.compile(learning_rate=0.01)
    model.fit(rows, epochs=30, verbose=0)
    assert model.report(rows)["recall@1"] == 1


@pytest.mark.parametrize("seed", range(3))
def test_the_figures_agree_with_a_full_ranking(seed, monkeypatch):
    monkeypatch.setattr(retrieval, "_SCORES_AT_ONCE", 100)
    random = np.random.default_rng(seed)
    queries, corpus = [f"q{n}" for n in range(7)], [f"p{n}" for n in range(30)]
    vectors = {text: random.normal(size=4) for text in queries + corpus}
    grades = random.integers(1, 4, (7, 30)) * (random.random((7, 30)) < 0.1)
    grades[:, 0] = 1
    pairs = [(query, passage) for query in queries for passage in corpus]

    def embed(texts):
        return np.array([vectors[text] for text in texts])

    judged = retrieval.judgements(pairs, grades.ravel().tolist(), [])
    found = retrieval.retrieval_scores(judged, [], embed)
    cosines = metrics.pairwise.cosine_similarity(embed(queries), embed(corpus))
    hits = np.take_along_axis(grades, np.argsort(-cosines), axis=1) > 0
    assert found["ndcg@10"] == pytest.approx(metrics.ndcg_score(grades, cosines, k=10))
    assert found["recall@10"] == pytest.approx(np.mean(hits[:, :10].sum(1) / hits.sum(1)))
    assert found["mrr@10"] == pytest.approx(np.mean(hits[:, :10].any(1) / (hits.argmax(1) + 1)))


@pytest.mark.parametrize("value", [1, np.nan])
def test_vectors_that_say_nothing_find_nothing(value):
    found = retrieval.retrieval_scores(
        {"q": {"a": 1}}, list("abc"), lambda texts: np.full((len(texts), 2), value)
    )
    assert found["mrr@10"] == pytest.approx(1 / 3)


def test_the_forms_of_a_report_agree():
    model, corpus = embedder(), ["dull", "great film", "rome", "a plot"]
    pairs = [("good", "great film"), ("good", "a plot"), ("ann", "rome")]
    expected = model.report(pairs, corpus=corpus)
    assert (expected["queries"], expected["passages"]) == (2, 4)
    assert model.report(["good", "ann"], [[1, 3], "rome"], corpus=corpus) == expected
    assert model.report([*pairs, ("ann", "dull")], [1, 1, 1, 0], corpus=corpus) == expected
    assert model.report(pairs, corpus=[*corpus, "good"])["passages"] == 5


@pytest.mark.parametrize(
    ("use", "cause"),
    [
        (lambda m: m.fit(TRIPLES, [1, 1, 1]), "no scores"),
        (lambda m: m.embed(TRIPLES), "no one vector"),
        (lambda m: m.fit([("a", "b", [3])]), r"texts\[0\]\[2:\]\[0\]` must be a string"),
        (lambda m: m.report(["a"], [4], corpus=["b"]), "index into the 1 passages"),
        (lambda m: m.report(["a"], corpus=["b"]), "a target for each"),
        (lambda m: m.report([("a", "b")], [0], corpus=["b"]), "No query has"),
    ],
)
def test_bad_input(use, cause):
    with pytest.raises(ValueError, match=cause):
        use(embedder())


@pytest.mark.slow
def test_the_command_trains_on_negatives_and_searches_a_corpus(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    embedder().save("base.keras")
    (tmp_path / "d.csv").write_text("\n".join(["query,passage,negative", *map(",".join, TRIPLES)]))
    (tmp_path / "corpus.txt").write_text("the plot\nparis\n")
    assert main(["train", "base.keras", "d.csv", "m.keras", "--epochs", "1"]) == 0
    assert "warning" not in capsys.readouterr().err
    assert main(["evaluate", "m.keras", "d.csv", "--corpus", "corpus.txt", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["passages"] == 7
