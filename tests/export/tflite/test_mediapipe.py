import json
import zipfile

import keras
import numpy as np
import pytest
import sentencepiece
from tokenizers import normalizers, processors

from bert_blocks.tasks import TASKS
from bert_blocks.text.new_characters import with_characters_of
from keras_bert_blocks import Tokenizer, build_bert, export_tflite, load_tflite, read_examples
from keras_bert_blocks.export.tflite.mediapipe import SENTENCEPIECE_FILE, advice, tokenizer_files
from tests.export.tflite.common import LONG, SHORT, wide_model
from tests.helpers import FIXTURES, VOCABULARY, assert_close, tiny_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore:A text of", "ignore:The classification head")


def test_the_archive_holds_the_vocabulary_and_labels_uncompressed(exported):
    with zipfile.ZipFile(exported("classification")[1].path) as archive:
        assert archive.read("vocab.txt").decode().splitlines() == VOCABULARY
        assert archive.read("labels.txt") == b"negative\npositive\n"
        assert {entry.compress_type for entry in archive.infolist()} == {zipfile.ZIP_STORED}


def changed(**parts):
    backend = tiny_tokenizer().backend
    for name, part in parts.items():
        setattr(backend, name, part)
    return Tokenizer(backend)


@pytest.mark.parametrize(
    ("task", "parts", "pairs", "runner", "reason"),
    [
        ("embedding", {}, False, "TextEmbedder", "strip accents"),
        ("classification", {}, True, None, "holds pairs"),
        ("question_answering", {}, False, None, "no task"),
        ("multi_label", {"normalizer": normalizers.NFC()}, False, None, "cased"),
        (
            "classification",
            {"post_processor": processors.RobertaProcessing(("a", 6), ("the", 5))},
            False,
            None,
            "cannot reproduce",
        ),
    ],
)
def test_the_report_says_where_mediapipe_differs(task, parts, pairs, runner, reason):
    tokenizer = changed(**parts)
    found, (note,) = advice(TASKS[task], tokenizer, tokenizer_files(tokenizer), pairs, True)
    assert found == runner
    assert reason in note and "LiteRT" in note


def test_learnt_emoji_are_in_the_vocabulary_and_the_report_asks_for_spaces():
    tokenizer, learnt = with_characters_of(tiny_tokenizer(), ["good👍"], len(VOCABULARY) + 1)
    files = tokenizer_files(tokenizer)
    assert learnt == {files["vocab.txt"].decode().splitlines().index("👍"): "👍"}
    runner, (note,) = advice(TASKS["classification"], tokenizer, files, False, True)
    assert runner == "TextClassifier" and "put spaces around emoji" in note


@pytest.mark.slow
def test_alberts_sentencepiece_model_gives_the_tokenizers_ids(data_dir):
    tokenizer = Tokenizer.from_pretrained("albert-base")
    model = tokenizer_files(tokenizer)[SENTENCEPIECE_FILE]
    texts = read_examples(data_dir / "sst2/dev.tsv").inputs
    for language in ("en", "zh"):
        articles = json.loads((data_dir / f"xquad/{language}.json").read_text("utf-8"))["data"]
        texts += [part["context"] for article in articles for part in article["paragraphs"]]
    texts += ["Café ZOË, ÉCOLE", "``Quoted''\tand\n\nspaced ", "1,000, 12, ½ ﬁn", "😀😀 Привет"]
    found = sentencepiece.SentencePieceProcessor(model_proto=model).encode(texts)
    expected = [parts[0].token_ids.tolist() for parts in tokenizer.split(texts)]
    assert [text for text, a, b in zip(texts, found, expected, strict=True) if a != b] == []


@pytest.mark.slow
def test_mediapipe_gives_the_models_scores_and_vectors(exported, mediapipe, tmp_path):
    albert = Tokenizer.from_pretrained("albert-base")
    model = wide_model("embedding", tokenizer=albert, vocabulary_size=albert.vocabulary_size)
    cases = [
        exported("classification"),
        exported("classification", sequence_length=16, max_length=16),
        exported("multi_label"),
        exported("embedding"),
        exported("embedding", pooling="cls", normalize=False),
        (model, export_tflite(model, tmp_path / "albert.tflite")),
    ]
    texts = [SHORT, LONG, "The PLOT, was dull!", ""]
    jobs = [(report.mediapipe, report.path, texts) for _, report in cases]
    jobs[-1] = (*jobs[-1][:2], [*texts, "Un CAFÉ à Zürich"])
    for (model, _), job, results in zip(cases, jobs, mediapipe(jobs), strict=True):
        if model.task == "embedding":
            assert_close(np.array(results), model.embed(job[2]), 1e-4)
        else:
            assert results == [pytest.approx(x.scores, abs=1e-4) for x in model.classify(job[2])]


@pytest.mark.slow
def test_an_int8_classifier_keeps_its_labels_in_mediapipe(mediapipe, data_dir, tmp_path):
    train, dev = (read_examples(data_dir / f"sst2/{name}.tsv") for name in ("train", "dev"))
    keras.utils.set_random_seed(0)
    model = build_bert("bert-tiny", task="classification", labels=train.labels)
    model.fit(train.inputs, train.targets, epochs=1, verbose=0)
    report = export_tflite(model, tmp_path / "model.tflite", quantization="int8")
    (results,) = mediapipe([(report.mediapipe, report.path, dev.inputs)])
    found = np.array([max(scores, key=scores.get) for scores in results])
    assert (found == [x.label for x in model.classify(dev.inputs)]).mean() >= 0.99
    assert (found == dev.targets).mean() > 0.7


@pytest.mark.slow
def test_mediapipe_refuses_a_tokenizer_that_it_cannot_reproduce(mediapipe, tmp_path):
    roberta = Tokenizer.from_pretrained("roberta-base")
    model = wide_model("classification", tokenizer=roberta, vocabulary_size=roberta.vocabulary_size)
    report = export_tflite(model, tmp_path / "model.tflite")
    assert report.mediapipe is None
    with pytest.raises(RuntimeError, match="process unit"):
        mediapipe([("TextClassifier", report.path, [SHORT])])


@pytest.mark.slow
def test_mediapipe_gives_familiarity_as_a_second_head(mediapipe):
    path = FIXTURES / "format_2" / "familiar.tflite"
    ((scores,),) = mediapipe([("TextClassifier", path, ["the film was good"])])
    expected = load_tflite(path).classify("the film was good")
    assert scores == pytest.approx(
        {**expected.scores, "familiarity": expected.familiarity}, abs=1e-4
    )
