"""Every loss and metric that Keras has, against scikit-learn or NumPy."""

import inspect

import keras
import numpy as np
import pytest
from sklearn import metrics as sk

from tests.helpers import examples, tiny_model

COUNT = 21
TEXTS = [
    f"{text} {letter}"
    for text, letter in zip(
        examples("classification", COUNT)[0], "abcdefghijklmnopqrstu", strict=True
    )
]
RANDOM = np.random.default_rng(0)
WEIGHTS = RANDOM.uniform(0.5, 2, COUNT).astype("float32")
CASES = {
    "two classes": ("classification", 2, RANDOM.integers(2, size=COUNT)),
    "three classes": ("classification", 3, RANDOM.integers(3, size=COUNT)),
    "labels": ("multi_label", 3, RANDOM.integers(2, size=(COUNT, 3))),
    "numbers": ("regression", None, RANDOM.uniform(0.1, 2, COUNT)),
}
ARGUMENTS = {
    "precisionatrecall": (0.6,),
    "recallatprecision": (0.5,),
    "sensitivityatspecificity": (0.6,),
    "specificityatsensitivity": (0.6,),
    "sparsetopkcategoricalaccuracy": (2,),
    "topkcategoricalaccuracy": (2,),
}
#: Those that work at a few hundred thresholds get this many, to be near enough to exact.
FINE = {"num_thresholds": 20_000}


class Case:
    """A model whose outputs fall on both sides of each threshold, and what it predicts."""

    def __init__(self, name):
        task, self.classes, self.y = CASES[name]
        self.name = name
        self.model = tiny_model(task, labels=self.classes, dropout=0)
        outputs = self.model.predict(TEXTS, verbose=0)
        dense, scale = self.model.head.output_dense, 1 / outputs.std(axis=0)
        dense.kernel.assign(dense.kernel * scale)
        dense.bias.assign(-outputs.mean(axis=0) * scale + (3 if task == "regression" else 0.1))
        self.outputs = self.model.predict(TEXTS, verbose=0).astype("float64")

    def expected(self, weights=None):
        """The right values by name. A name that is missing must be refused."""
        mean = lambda values: np.average(np.reshape(values, (COUNT, -1)).mean(1), weights=weights)  # noqa: E731
        z, y = self.outputs, self.y
        if self.name == "numbers":
            return distances(y[:, None], z, mean) | {
                "meanabsolutepercentageerror": 100 * mean(abs(y - z[:, 0]) / y),
                "meansquaredlogarithmicerror": mean((np.log1p(y) - np.log1p(z[:, 0])) ** 2),
                "poisson": mean(z[:, 0] - y * np.log(z[:, 0])),
                "r2score": sk.r2_score(y, z[:, 0], sample_weight=weights),
            }
        if self.name == "labels":
            p = 1 / (1 + np.exp(-z))
            f1 = sk.f1_score(y, p > 0.5, average=None, sample_weight=weights)
            each = None if weights is None else weights.repeat(3)
            return (
                distances(y, p, mean)
                | yes_or_no(y, z, mean, weights)
                | {"f1score": f1, "fbetascore": f1, "accuracy": mean(y == (z > 0))}
                | dict.fromkeys(["iou", "meaniou"], jaccard(y.ravel(), z.ravel() > 0, each))
            )
        p = np.exp(z) / np.exp(z).sum(1, keepdims=True)
        rows, right, best = np.eye(self.classes)[y], p[np.arange(COUNT), y], z.argmax(1)
        f1 = sk.f1_score(y, best, average=None, sample_weight=weights)
        entropy = sk.log_loss(y, p, sample_weight=weights)
        top_two = mean((p > right[:, None]).sum(1) < 2)
        focal = mean(-((1 - right) ** 2) * np.log(right))
        hinge = np.maximum(((1 - rows) * z).max(1) - (rows * z).sum(1) + 1, 0)
        found = distances(rows, p, mean) | {
            **{f"{s}categoricalcrossentropy": entropy for s in ("", "sparse")},
            **{f"{s}categoricalaccuracy": mean(y == best) for s in ("", "sparse")},
            **{f"{s}topkcategoricalaccuracy": top_two for s in ("", "sparse")},
            **{f"{s}categoricalfocalcrossentropy": focal / 4 for s in ("", "sparse")},
            **dict.fromkeys(
                ["iou", "meaniou", "onehotiou", "onehotmeaniou"], jaccard(y, best, weights)
            ),
            "categoricalgeneralizedcrossentropy": mean((1 - right**0.5) / 0.5),
            "categoricalhinge": mean(hinge),
            "kldivergence": entropy,
            "accuracy": sk.accuracy_score(y, best, sample_weight=weights),
            "f1score": f1,
            "fbetascore": f1,
        }
        if self.classes == 2:
            found |= yes_or_no(y[:, None], z[:, 1:] - z[:, :1], mean, weights)
        return found

    def evaluate(self, weights=None, **compiled):
        # Run eagerly, since tracing would take longer.
        self.model.compile(run_eagerly=True, **compiled)
        y = self.y.tolist()
        return self.model.evaluate(TEXTS, y, 16, 0, sample_weight=weights, return_dict=True)


def distances(y, p, mean):
    error = abs(y - p)
    return {
        "meansquarederror": mean(error**2),
        "rootmeansquarederror": mean(error**2) ** 0.5,
        "meanabsoluteerror": mean(error),
        "huber": mean(np.where(error < 1, error**2 / 2, error - 0.5)),
        **dict.fromkeys(["logcosh", "logcosherror"], mean(np.log(np.cosh(error)))),
    }


def jaccard(y, predicted, weights):
    return sk.jaccard_score(y, predicted, average="macro", sample_weight=weights)


def yes_or_no(y, z, mean, weights):
    p = 1 / (1 + np.exp(-z))
    right, slack = np.where(y, p, 1 - p), np.maximum(1 - (2 * y - 1) * z, 0)
    flat = {"sample_weight": None if weights is None else weights.repeat(y.shape[1])}
    truth, score, said = y.ravel(), p.ravel(), p.ravel() > 0.5
    counts = sk.confusion_matrix(truth, said, **flat).ravel()
    names = ["truenegatives", "falsepositives", "falsenegatives", "truepositives"]
    precision, recall, _ = sk.precision_recall_curve(truth, score, **flat)
    false_rate, true_rate, _ = sk.roc_curve(truth, score, drop_intermediate=False, **flat)
    return dict(zip(names, counts, strict=True)) | {
        "binarycrossentropy": mean(-np.log(right)),
        "binaryfocalcrossentropy": mean(-((1 - right) ** 2) * np.log(right)),
        "hinge": mean(slack),
        "squaredhinge": mean(slack**2),
        "binaryaccuracy": sk.accuracy_score(truth, said, **flat),
        "binaryiou": jaccard(truth, said, flat["sample_weight"]),
        "precision": sk.precision_score(truth, said, **flat),
        "recall": sk.recall_score(truth, said, **flat),
        "auc": sk.roc_auc_score(truth, score, **flat),
        "precisionatrecall": precision[recall >= 0.6].max(),
        "recallatprecision": recall[precision >= 0.5].max(),
        "sensitivityatspecificity": true_rate[1 - false_rate >= 0.6].max(),
        "specificityatsensitivity": (1 - false_rate)[true_rate >= 0.6].max(),
    }


def spellings(module, classes):
    """Yields each built-in's plain name with its object, its function and its names."""
    for name, item in vars(module).items():
        plain = name.replace("_", "").lower()
        if not callable(item) or plain in NOT_OBJECTIVES:
            continue
        takes = inspect.signature(item).parameters
        if inspect.isclass(item):
            options = {"num_classes": classes, "target_class_ids": list(range(classes))} | FINE
            if plain == "binaryiou":
                options = {}
            yield (
                plain,
                item(*ARGUMENTS.get(plain, ()), **{k: options[k] for k in options.keys() & takes}),
            )
        elif plain not in ARGUMENTS and "q" not in takes:
            yield plain, item
        if plain not in ARGUMENTS and plain != "auc" and "q" not in takes:
            try:
                module.get(name)
            except (ValueError, TypeError):
                continue  # Keras does not know the name, or needs arguments with it.
            yield plain, name


NOT_OBJECTIVES = ("get", "serialize", "deserialize", "loss", "metric", "meanmetricwrapper")
#: Right for some targets only, and checked in tests of their own.
CONDITIONAL = {
    "numbers": yes_or_no(np.array([[0], [1]]), np.array([[0.0], [1.0]]), np.mean, None).keys(),
    "three classes": {"binarycrossentropy", "binaryfocalcrossentropy"},
}


@pytest.fixture(scope="module", params=CASES)
def case(request):
    return Case(request.param)


def sorted_out(case, module, argument):
    """The built-ins that `compile` takes. Those with no right value must be refused."""
    expected, taken = case.expected(), []
    for plain, given in spellings(module, 2 if case.name == "labels" else case.classes or 2):
        if plain in expected:
            taken.append((plain, given))
        elif plain not in CONDITIONAL.get(case.name, ()):
            with pytest.raises(ValueError, match=r"would not mean anything.*(Use|[Pp]ass)"):
                case.model.compile(**{argument: given if argument == "loss" else [given]})
    assert len(taken) > 15
    return taken


@pytest.mark.slow
def test_every_loss(case):
    expected = case.expected()
    y = case.y[:, None] if case.name == "numbers" else case.y
    y, outputs = (keras.ops.convert_to_tensor(x, "float32") for x in (y, case.outputs))
    for plain, given in sorted_out(case, keras.losses, "loss"):
        case.model.compile(loss=given, metrics=[])
        found = float(case.model.compute_loss(None, y, outputs))
        assert found == pytest.approx(expected[plain], rel=1e-4), given
    assert case.evaluate(loss=given)["loss"] == pytest.approx(found, rel=1e-4)


@pytest.mark.parametrize("weights", [None, WEIGHTS], ids=["plain", "weighted"])
@pytest.mark.slow
def test_every_metric(case, weights):
    taken, expected = sorted_out(case, keras.metrics, "metrics"), case.expected(weights)
    argument = "metrics" if weights is None else "weighted_metrics"
    figures = case.evaluate(weights, **{"metrics": [], argument: [given for _, given in taken]})
    found = list(case.model.get_metrics_result().values())[1:]
    assert len(figures) > len(found) == len(taken)
    for (plain, given), value in zip(taken, found, strict=True):
        assert keras.ops.convert_to_numpy(value) == pytest.approx(expected[plain], 1e-3), given


@pytest.mark.slow
def test_settings_that_say_what_a_metric_reads():
    labels, classes = Case("labels"), Case("three classes")
    found = labels.evaluate(
        metrics=[
            keras.metrics.Recall(0.0, name="recall"),
            keras.metrics.AUC(from_logits=True, name="auc", **FINE),
            "acc",
        ],
        loss=keras.losses.Dice(axis=-1),
    )
    expected, p = labels.expected(), 1 / (1 + np.exp(-labels.outputs))
    dice = 1 - np.mean(2 * (p * labels.y).sum(1) / (p + labels.y).sum(1))
    assert [found[name] for name in ("recall", "auc", "acc", "loss")] == pytest.approx(
        [expected["recall"], expected["auc"], expected["binaryaccuracy"], dice], 1e-3
    )

    found = classes.evaluate(
        metrics=[
            keras.metrics.Recall(class_id=2, name="recall"),
            keras.metrics.AUC(multi_label=True, from_logits=True, name="auc", **FINE),
        ],
        loss="binary_crossentropy",
    )
    y, z = classes.y, classes.outputs
    p = np.exp(z) / np.exp(z).sum(1, keepdims=True)
    against_the_rest = np.logaddexp(0, z * (1 - 2 * np.eye(3)[y])).mean()
    assert [found["recall"], found["auc"], found["loss"]] == pytest.approx(
        [
            sk.recall_score(y == 2, p[:, 2] > 0.5),
            sk.roc_auc_score(y, p, multi_class="ovr"),
            against_the_rest,
        ],
        1e-3,
    )


def test_keras_functions_and_losses_inside_a_wrapper():
    case, wrap = Case("labels"), keras.metrics.MeanMetricWrapper
    found = case.evaluate(
        metrics=[
            wrap(keras.metrics.binary_crossentropy, "plain"),
            wrap(keras.metrics.binary_crossentropy, "logits", from_logits=True),
            wrap(keras.losses.BinaryCrossentropy(), "object"),
            keras.losses.BinaryCrossentropy(from_logits=True, name="bare"),
        ]
    )
    expected = case.expected()["binarycrossentropy"]
    assert [found[n] for n in ("plain", "logits", "object", "bare")] == pytest.approx(
        [expected] * 4, 1e-3
    )


@pytest.mark.slow
def test_a_regressor_may_learn_zeros_and_ones_as_logits():
    case = Case("numbers")
    case.y = CASES["two classes"][2]
    bias = case.model.head.output_dense.bias
    bias.assign(bias - 3)
    expected = yes_or_no(case.y[:, None], case.outputs - 3, np.mean, None)
    found = case.evaluate(
        loss=keras.losses.BinaryCrossentropy(from_logits=True), metrics=["recall", "accuracy"]
    )
    assert [found["loss"], found["recall"], found["accuracy"]] == pytest.approx(
        [expected[name] for name in ("binarycrossentropy", "recall", "binaryaccuracy")], 1e-3
    )
    with pytest.raises(ValueError, match="from_logits=True"):
        case.model.compile(loss="binary_crossentropy")


@pytest.mark.slow
def test_filler_rows_saving_and_callbacks(tmp_path):
    case = Case("two classes")
    model, y, expected = case.model, case.y.tolist(), case.expected()
    metrics = ["recall", keras.metrics.F1Score("macro", name="f1"), keras.metrics.binary_accuracy]
    model.compile(keras.optimizers.SGD(0.0), "kld", metrics=metrics, jit_compile=True)
    stopping = keras.callbacks.EarlyStopping("recall")
    model.fit(TEXTS, y, batch_size=16, callbacks=[stopping], verbose=0)
    assert stopping.best == pytest.approx(expected["recall"])
    assert stopping.monitor_op(1.0, 0.0)

    model.save(tmp_path / "model.keras")
    found = keras.saving.load_model(tmp_path / "model.keras").evaluate(TEXTS, y, 16, verbose=0)
    names = ("kldivergence", "recall", "f1score", "binaryaccuracy")
    assert found == pytest.approx([np.mean(expected[name]) for name in names], 1e-4)


@pytest.mark.slow
def test_a_tagger_and_the_users_own_functions():
    model, (words, tags) = tiny_model("token_classification"), examples("token_classification")
    sparse = model.evaluate(words, tags, verbose=0)

    def raw(y_true, y_pred):
        return keras.losses.sparse_categorical_crossentropy(y_true, y_pred, from_logits=True)

    model.compile(loss="categorical_crossentropy", metrics=["categorical_accuracy", raw])
    assert model.evaluate(words, tags, verbose=0) == pytest.approx([*sparse, sparse[0]], 1e-5)
