"""The task `classification`: one label for each text or pair."""

import copy
import dataclasses
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, Self, overload

import numpy as np

from bert_blocks import display
from bert_blocks.batches.rows import Nest
from bert_blocks.files import label_cells
from bert_blocks.files.records import Record, show
from bert_blocks.files.values import as_label, only_item, unpack
from bert_blocks.tasks.multi_label import MultiLabelClassification
from bert_blocks.tasks.shared import explaining, rejection, reports, scores, suggesting
from bert_blocks.tasks.shared.labels import LabelIndex, as_classes, finite_numbers, label_names
from bert_blocks.tasks.shared.reports import Report
from bert_blocks.tasks.shared.task import Task, softmax
from bert_blocks.tasks.shared.types import ClassWeight, Inputs, UserData
from bert_blocks.tasks.shared.whole_text import Scores, WholeTextTask, named_scores
from bert_blocks.text.inputs import Text, as_texts, is_one_text, with_blanks_as_text


@dataclasses.dataclass(frozen=True)
class Classification(display.Shown):
    """The likeliest label, its probability, and the probability of every label.

    `familiarity` is the estimated share of new in-scope texts that look less like the training
    data than this one, or `None` if the model has not learnt it. `accepted` is false where that is
    below the model's `threshold`: the text then seems to fit none of the labels. Without it, a
    model with a `none_label` goes by the probability of that label.
    """

    label: str
    score: float
    scores: Scores = Scores()  # noqa: RUF009
    familiarity: float | None = None
    accepted: bool = True

    def as_row(self) -> display.Row:
        row = {"label": self.label, "score": self.score, "accepted": self.accepted}
        return row if self.familiarity is None else row | {"familiarity": self.familiarity}


class ClassifiesTexts(Task):
    """What a task gains from having a `classify` that gives each text one label."""

    classify: Callable[..., Any]

    def explain(self, text: str, label: str | None = None) -> explaining.Explanation:
        """How much each word counts for the answer, or for another `label`.

        Returns:
            A list with each word's `text`, `start`, `end` and `weight`: how far the label's
            log-odds fall when the word is left out. A notebook shows it as coloured text.
        """

        def measure(texts: list[str]) -> list[Mapping[str, float]]:
            return [explaining.class_log_odds(each.scores) for each in self.classify(texts)]

        return explaining.explain(text, label, measure)

    def texts_to_label(self, texts: UserData, count: int) -> list[int]:
        """The indices of the `count` texts whose labels would teach the model most, best first.

        Groups of similar texts that it turns away come first, since each may be a missing label,
        and then a spread of those it is unsure of. Blanks, near copies and texts that it was
        trained on are left out, so there may be fewer. A .tflite file does not know which those
        are, and groups texts by their spelling, so ask the Keras model if you have it.
        """
        return [each.number for each in self.suggestions(texts, count)]

    def suggestions(self, texts: UserData, count: int) -> list[suggesting.Suggestion]:
        """As `texts_to_label`, with the group that each text stands for."""
        inputs = self.as_inputs(with_blanks_as_text(self.inputs_only(texts), "texts"))
        if inputs and not isinstance(inputs[0], str | list):
            raise ValueError(
                "Texts to label are chosen among single texts, not pairs or token ids."
            )
        strings = [each if isinstance(each, str) else " ".join(each) for each in inputs]

        def embed(texts: list[str]) -> np.ndarray | None:
            return self.model.infer_vectors(self.prediction_rows(texts))

        is_labelled = self.model.fit_record.has_trained_on(inputs)
        return suggesting.suggest(strings, self.classify(strings), is_labelled, count, embed)

    def guessed_targets(self, inputs: Inputs, classes: np.ndarray, like: Nest) -> list[Nest]:
        """Targets that give the inputs these classes, in the form of the target `like`."""
        if np.size(like) > 1:
            return list(np.eye(len(self.labels), dtype="float32")[classes])
        return [self.labels[number] for number in classes]


class ClassificationTask(ClassifiesTexts, WholeTextTask):
    name = "classification"
    export_output, export_activation, label_output = "scores", "softmax", "label"
    output_kind, problem_type = "classes", "single_label_classification"
    has_classes = True
    #: What the compiled loss needs: class `"indices"`, one-hot `"rows"`, or `None` for either.
    target_form: str | None = None
    mediapipe = "TextClassifier"
    default_options: ClassVar[dict[str, Any]] = WholeTextTask.default_options | {"none_label": None}
    #: Whether the none label was moved to the end, so that the user's indices would mislead.
    labels_were_moved = False
    #: A report's own none label, in place of the model's.
    _scored_none_label: str | None = None

    @property
    def head_labels(self) -> list[str]:
        """The names of the head's columns."""
        return self.model.labels

    @property
    def labels(self) -> list[str]:
        known, scored = self.head_labels, self._scored_none_label
        return known if scored is None or scored in known else [*known, scored]

    @property
    def answer_labels(self) -> list[str]:
        return self.head_labels if super().none_label is None else list(self.head_labels)[:-1]

    @property
    def none_label(self) -> str | None:
        return super().none_label if self._scored_none_label is None else self._scored_none_label

    def with_none_label(self, none_label: str) -> Self:
        task = copy.copy(self)
        (task._scored_none_label,) = label_names([none_label])
        return task

    @classmethod
    def check_options(cls, options: dict[str, Any]) -> dict[str, Any]:
        options = super().check_options(options)
        if (name := options["none_label"]) is not None:
            if not isinstance(name, str | numbers.Integral):
                raise TypeError(f"`none_label` must be one label's name. Received: {name!r:.80}")
            options["none_label"] = str(name)
        return options

    @overload
    def classify(self: Any, texts: Text, *, batch_size: int | None = None) -> Classification: ...
    @overload
    def classify(
        self: Any, texts: Iterable[Text], *, batch_size: int | None = None
    ) -> list[Classification]: ...
    def classify(self, texts: UserData, *, batch_size: int | None = None) -> Any:
        """Returns a `Classification` for a text or pair, or a list of them for a list."""
        rows = self.prediction_rows(self.as_inputs(texts))
        results = [self.decode(*found) for found in self.model.infer_familiar(rows, batch_size)]
        return results[0] if is_one_text(texts) else display.Results(results)

    def decode(self, logits: np.ndarray, familiarity: float | None) -> Classification:
        labels = self.answer_labels
        chances, best = softmax(logits[: len(labels)]), self.likeliest(logits)
        named, is_accepted = named_scores(labels, chances), bool(self._accepts(familiarity))
        learnt = None if self.model.rejects_by_class else familiarity
        return Classification(labels[best], float(chances[best]), named, learnt, is_accepted)

    def likeliest(self, logits: np.ndarray) -> int:
        """The index of the answer, which is never the none label."""
        return int(logits[: len(self.answer_labels)].argmax())

    @property
    def _threshold(self) -> float:
        threshold = self.model.threshold
        return rejection.USUAL_THRESHOLD if threshold is None else threshold

    def _accepts(self, familiarity: Nest) -> Nest:
        return rejection.accepts(familiarity, self._threshold)

    @overload
    def zero_shot(
        self: Any,
        texts: str,
        labels: Iterable[str],
        *,
        template: str = ...,
        multi_label: bool = ...,
        batch_size: int | None = ...,
    ) -> Classification | MultiLabelClassification: ...
    @overload
    def zero_shot(
        self: Any,
        texts: Iterable[str],
        labels: Iterable[str],
        *,
        template: str = ...,
        multi_label: bool = ...,
        batch_size: int | None = ...,
    ) -> list[Classification | MultiLabelClassification]: ...
    def zero_shot(
        self,
        texts: UserData,
        labels: Any,
        *,
        template: str = "This example is {}.",
        multi_label: bool = False,
        batch_size: int | None = None,
    ) -> Any:
        """Classifies into any `labels`, with a model that was trained on entailment (NLI).

        Each label is put into `template`, and scored by how far the text entails the result.

        Returns:
            What `classify` does, or with `multi_label`, what a multi-label model's does.
        """
        names, strings = label_names(labels), as_texts(texts)
        if template.count("{}") != 1 or (strings and not isinstance(strings[0], str)):
            raise ValueError("`zero_shot` takes single texts, and a `template` with one {} in it.")
        entails, against = self._entailment_classes()
        pairs = [(text, template.replace("{}", name)) for text in strings for name in names]
        found = self.for_each(pairs, batch_size, lambda logits: logits)
        results: list[Any] = []
        for logits in np.reshape(found, (len(strings), len(names), len(self.labels))):
            if multi_label or len(names) == 1:  # Each label is judged by itself.
                chances = softmax(logits[:, [against, entails]])[:, 1]
            else:
                chances = softmax(logits[:, entails])
            by_label = dict(zip(names, chances.tolist(), strict=True))
            ranked = sorted(names, key=lambda name: -by_label[name])
            if multi_label:
                applying = [name for name in ranked if by_label[name] > 0.5]
                results.append(MultiLabelClassification(applying, by_label))
            else:
                results.append(Classification(ranked[0], by_label[ranked[0]], by_label))
        return results[0] if isinstance(texts, str) else results

    def _entailment_classes(self) -> tuple[int, int]:
        """The class that means entailment, and the one that most denies it."""
        names = [name.lower() for name in self.labels]
        entails = [n for n, name in enumerate(names) if name.startswith("entail")]
        against = [n for n, name in enumerate(names) if name.startswith(("contradict", "no"))]
        if not entails or not against:
            raise ValueError(
                "`zero_shot` needs a model whose labels include entailment and contradiction, such "
                f"as facebook/bart-large-mnli. This one has {list(self.labels)}."
            )
        return entails[0], against[0]

    def records(self, inputs: Inputs, batch_size: int | None, **flags: Any) -> Sequence[Any]:
        return self.classify(inputs, batch_size=batch_size)

    def name_example(self, label: str, words: str, sample: tuple[Nest, Nest]) -> Nest:
        return (words, label) if isinstance(sample[0], str) and np.isscalar(sample[1]) else None

    def target_array(self, targets: list[Any]) -> np.ndarray:
        index, form = LabelIndex(self.labels), self.target_form
        if self.labels_were_moved:
            self._refuse_places(targets[0])
        if np.size(targets[0]) == 1:
            labels = (np.ravel(target)[0] if np.ndim(target) else target for target in targets)
            y = np.array([index(label, f"`y[{i}]`") for i, label in enumerate(labels)], "int32")
            return np.eye(len(self.labels), dtype="float32")[y] if form == "rows" else y
        rows = finite_numbers(targets, "y")
        if rows.shape[1:] != (len(self.labels),):
            raise ValueError(
                f"`y` must hold a label, or {len(self.labels)} probabilities, for each example. "
                f"Received shape {rows.shape}."
            )
        if form != "indices":
            return rows
        if ((rows == 1).sum(axis=1) != 1).any() or np.count_nonzero(rows) != len(rows):
            raise ValueError(
                "`y` has rows that are not one-hot. For soft targets, compile with `loss=keras."
                "losses.CategoricalCrossentropy(from_logits=True)`. For several labels a text, "
                'use `task="multi_label"`.'
            )
        return rows.argmax(axis=1).astype("int32")

    def _refuse_places(self, target: Nest) -> None:
        if np.asarray(target).dtype.kind not in "biuf":
            return
        if np.size(target) > 1 or label_names(np.ravel(target))[0] not in self.labels:
            raise ValueError(
                f"The none label has been moved to the end of `labels`, so {target!r:.80} in `y` "
                "may mean another label than you do. Give names, or list that label last."
            )

    def _class_weights(self, y: np.ndarray, class_weight: ClassWeight) -> np.ndarray:
        return LabelIndex(self.labels).weights(class_weight)[as_classes(y)]

    def judge(
        self, logits: list[np.ndarray], shares: list[float | None], truth: list[Nest]
    ) -> rejection.Judged:
        given, none = as_classes(np.array(truth)), self.labels.index(str(self.none_label))
        answers = np.array(logits)[:, : len(self.answer_labels)]
        decided = np.full((len(given), len(self.labels)), -np.inf)
        decided[:, : answers.shape[1]] = answers
        if not (is_none := given == none).any():
            return rejection.Judged(list(decided), {}, {})
        familiarity, threshold = np.array(shares, "float64"), self._threshold
        # The further below the threshold a text is, the surer its rejection counts as.
        lead = np.log((threshold + 2e-3) / (familiarity + 1e-3))
        is_out = ~self._accepts(familiarity)
        decided[is_out, none] = (answers.max(axis=1) + lead)[is_out]
        # A report's own none label may be one of the model's answers, which then rejects too.
        familiarity[answers.argmax(axis=1) == none] = 0
        outcomes = rejection.Outcomes(familiarity, is_none, answers.argmax(axis=1) == given)
        tables = {"thresholds": outcomes.table(threshold)}
        return rejection.Judged(list(decided), outcomes.figures(threshold), tables)

    def score(self, logits: list[np.ndarray], truth: list[Nest]) -> Report:
        counts = scores.class_counts(*_choices(logits, truth), len(self.labels))
        return {
            "accuracy": float(counts[0].sum() / len(truth)),
            "macro_f1": scores.macro_f1(*counts),
        }

    def details(self, logits: list[np.ndarray], truth: list[Nest], inputs: Inputs) -> Report:
        names, (given, found) = list(self.labels), _choices(logits, truth)
        mistakes = []
        for index in np.flatnonzero(given != found):
            chances, wanted, got = softmax(logits[index]), given[index], found[index]
            mistakes.append((index, chances[got] - chances[wanted], names[wanted], names[got]))
        return {
            "confusion_matrix": scores.confusion_matrix(given, found, len(names)),
            "per_class": reports.per_class(names, *scores.class_counts(given, found, len(names))),
            "confused_pairs": reports.confused_pairs(mistake[2:] for mistake in mistakes),
            "likely_mislabelled": reports.likely_mislabelled(mistakes, inputs),
        }

    def from_served(self, outputs: dict[str, np.ndarray]) -> np.ndarray:
        """An export has no score for the none label, so that gets the least logit."""
        chances = np.zeros(len(self.head_labels), "float32")
        chances[: len(self.answer_labels)] = outputs["scores"]
        return np.log(np.maximum(chances, np.finfo("float32").tiny))

    @classmethod
    def suits_labels(cls, records: Sequence[Record], column: str) -> bool:
        names = [as_label(record, column, record[column]) for record in records]
        distinct = set(names)
        for record, name in zip(records, names, strict=True):
            parts = label_cells.split_hashes(label_cells.split(name), distinct)
            if len(parts) > 1 and ("|" in name or distinct.intersection(parts)):
                raise record.error(
                    column,
                    f"holds {show(name)}, which may be one label or several. "
                    'Set task to "multi_label" or "classification"',
                )
        return True

    @classmethod
    def read_targets(
        cls, records: Sequence[Record], column: str, inputs: Inputs
    ) -> label_cells.Targets:
        names = [as_label(record, column, _one_label(record[column])) for record in records]
        return names, label_cells.label_names(records, [[name] for name in names])


def with_none_last(labels: list[str], none_label: str) -> list[str]:
    """The labels of a head that has a none label, whether or not the user listed that."""
    if len(answers := [label for label in labels if label != none_label]) < 2:
        raise ValueError(
            f"Beside the none label {none_label!r} there must be at least two labels, but there "
            f"are only {answers}. Add examples of what the model should know. To tell one label "
            "from everything else, leave `none_label` out."
        )
    return [*answers, none_label]


def _one_label(value: object) -> object:
    label = only_item(unpack(value))
    # A string that only looks like a list, such as "[1]", is the name of a class.
    return value if isinstance(value, str) and not isinstance(label, str) else label


def _choices(logits: list[np.ndarray], truth: list[Nest]) -> tuple[np.ndarray, np.ndarray]:
    """The given classes, and the predicted ones."""
    return as_classes(np.array(truth)), np.array([row.argmax() for row in logits])
