"""scikit-learn estimators that take lists of strings. They need the `sklearn` extra."""

import warnings
from typing import Any, Literal, Self

import keras
import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import check_random_state, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted

from bert_blocks.tasks.shared.labels import label_names
from bert_blocks.tasks.shared.task import softmax
from keras_bert_blocks.builder import build_bert
from keras_bert_blocks.models.task_model import TaskModel


class _BertEstimator(BaseEstimator):
    def __init__(
        self,
        source: Any = "minilm",
        *,
        epochs: int | Literal["auto"] = "auto",
        batch_size: int | None = None,
        learning_rate: float | None = None,
        max_length: int | None = None,
        options: dict[str, Any] | None = None,
        random_state: Any = None,
        verbose: int = 0,
    ) -> None:
        """Every `fit` starts again from `source`, and leaves the Keras model in `model_`.

        Args:
            source: As for `build_bert`.
            epochs: As for the model's `fit`.
            batch_size: The texts in a step.
            learning_rate: The peak rate. By default it suits the model.
            max_length: The most tokens in a sequence.
            options: Further arguments of `build_bert`, such as `{"dropout": 0.2}`.
            random_state: If given, `fit` seeds Keras with it. That seeds Python and NumPy too.
            verbose: As for the model's `fit`.
        """
        self.source = source
        self.epochs = epochs
        self.batch_size = batch_size
        self.learning_rate = learning_rate
        self.max_length = max_length
        self.options = options
        self.random_state = random_state
        self.verbose = verbose

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.string = tags.input_tags.one_d_array = True
        return tags

    def _trained(self, x: Any, y: Any, sample_weight: Any, task: str, labels: Any) -> TaskModel:
        if self.random_state is not None:
            keras.utils.set_random_seed(int(check_random_state(self.random_state).randint(2**31)))
        options = {"max_length": self.max_length, **(self.options or {})}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The .* head on .* is new")
            model = build_bert(self.source, task=task, labels=labels, **options)
        if self.learning_rate is not None:
            model.compile(learning_rate=self.learning_rate)
        model.fit(x, y, self.batch_size, self.epochs, self.verbose, sample_weight=sample_weight)
        return model

    def _outputs(self, x: Any) -> np.ndarray:
        check_is_fitted(self)
        return self.model_.predict(x, batch_size=self.batch_size, verbose=0)


class BertClassifier(ClassifierMixin, _BertEstimator):
    """Fine-tunes a classifier of texts or pairs.

    Example:

    ```python
    from keras_bert_blocks.estimators import BertClassifier

    classifier = BertClassifier("bert-tiny").fit(["Dull.", "Wonderful."], ["bad", "good"])
    classifier.predict_proba(["A wonderful film."])
    ```
    """

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        y = column_or_1d(y, warn=True)
        check_classification_targets(y)
        classes = np.unique(y)
        self.model_ = self._trained(X, y, sample_weight, "classification", classes)
        self.classes_ = classes
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """A row for each text, and a column for each of `classes_`."""
        logits = self._outputs(X)  # The model has any none label last.
        return softmax(logits[:, list(map(self.model_.labels.index, label_names(self.classes_)))])

    def predict(self, X: Any) -> np.ndarray:
        """With a `none_label` among the options, a text that is turned away gets that label."""
        check_is_fitted(self)
        names, task = label_names(self.classes_), self.model_.text_task
        if task.none_label not in names:
            return self.classes_[self.predict_proba(X).argmax(axis=1)]
        results = self.model_.classify(X, batch_size=self.batch_size)
        given = (result.label if result.accepted else task.none_label for result in results)
        return self.classes_[list(map(names.index, given))]


class BertRegressor(RegressorMixin, _BertEstimator):
    """Fine-tunes a model that gives a number for each text or pair."""

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        y = column_or_1d(y, warn=True)
        self.model_ = self._trained(X, y, sample_weight, "regression", None)
        return self

    def predict(self, X: Any) -> np.ndarray:
        return self._outputs(X)[:, 0]
