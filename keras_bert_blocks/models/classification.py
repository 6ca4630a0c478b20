"""The head and the loss of the task `classification`."""

from collections.abc import Mapping
from typing import Any

import keras

from bert_blocks.batches.rows import Nest
from bert_blocks.tasks.classification import ClassificationTask, with_none_last
from bert_blocks.tasks.shared.labels import label_names
from keras_bert_blocks.layers.common import serializable
from keras_bert_blocks.models.rejecting import RejectingModel
from keras_bert_blocks.models.task_model import from_task
from keras_bert_blocks.training.objectives import AdaptedLoss

_ONE_HOT_LOSSES = (keras.losses.CategoricalCrossentropy, keras.losses.CategoricalFocalCrossentropy)


@serializable
class TextClassifier(RejectingModel):
    """Gives logits `[B, labels]`."""

    task_class = ClassificationTask
    text_task: ClassificationTask
    classify = from_task(ClassificationTask.classify)
    zero_shot = from_task(ClassificationTask.zero_shot)

    @classmethod
    def check_labels(cls, labels: Any) -> list[str] | None:
        names = super().check_labels(labels)
        if names is not None and len(names) < 2:
            raise ValueError(
                f"Classification needs at least two `labels`. Received: {names}. "
                'For one score a text, use `task="regression"`.'
            )
        return names

    @classmethod
    def arrange_labels(cls, labels: Nest, options: Mapping[str, object]) -> list[str] | None:
        if labels is not None and (none_label := options.get("none_label")) is not None:
            labels = with_none_last(label_names(labels), str(none_label))
        return cls.check_labels(labels)

    def on_compiled(self) -> None:
        self.text_task.target_form = self._target_form()

    def _target_form(self) -> str | None:
        """What the compiled loss needs: `"indices"`, one-hot `"rows"`, or whichever is given."""
        loss = self.loss
        if isinstance(loss, _ONE_HOT_LOSSES):
            return "rows"
        if isinstance(loss, AdaptedLoss):
            return "indices" if loss.targets == "index" else None
        return "indices" if isinstance(loss, keras.losses.SparseCategoricalCrossentropy) else None

    def default_loss(self) -> keras.Loss:
        return keras.losses.SparseCategoricalCrossentropy(from_logits=True)

    def default_metrics(self) -> list[keras.Metric | str]:
        return ["accuracy"]
