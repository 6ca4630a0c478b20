"""The heads and the loss of the task `intent_slots`."""

from collections.abc import Mapping
from typing import Any

import keras

from bert_blocks.batches.rows import Nest
from bert_blocks.tasks.classification import with_none_last
from bert_blocks.tasks.intent_slots import INTENTS, SLOTS, IntentSlotsTask
from bert_blocks.tasks.shared.labels import label_names
from bert_blocks.tasks.token_classification import TaggingTask
from keras_bert_blocks.layers.common import Tensor, as_rows, serializable
from keras_bert_blocks.models.auto.tag_tuner import TagTuner
from keras_bert_blocks.models.dense_head import DenseHead, head_dropout
from keras_bert_blocks.models.rejecting import RejectingModel
from keras_bert_blocks.models.task_model import from_task
from keras_bert_blocks.training.objectives import Outputs
from keras_bert_blocks.training.several_losses import SeveralLosses


@serializable
class IntentSlotsModel(SeveralLosses, RejectingModel):
    """Gives `intent_logits` `[B, intents]` and `slot_logits` `[B, L, slots]`.

    The loss is the mean over texts for the intents, plus the mean over words for the slots.
    """

    task_class = IntentSlotsTask
    text_task: IntentSlotsTask
    parse = from_task(IntentSlotsTask.parse)
    classify = from_task(IntentSlotsTask.classify)
    tag = from_task(TaggingTask.tag)
    tag_words = from_task(TaggingTask.tag_words)

    reads_summary = False
    head_names = ("head", "slot_head")

    @classmethod
    def check_labels(cls, labels: Any) -> Any:
        if not isinstance(labels, Mapping) or set(labels) != {"intents", "slots"}:
            raise ValueError(
                'The task \'intent_slots\' needs `labels={"intents": [...], "slots": [...]}`, '
                f"as `read_examples` gives them. Received: {labels!r:.80}"
            )
        names = {part: label_names(labels[part]) for part in ("intents", "slots")}
        if len(names["intents"]) < 2:
            raise ValueError(
                f"There must be at least two intents. Received: {names['intents']}. "
                'For slots alone, use `task="token_classification"`.'
            )
        return names

    @classmethod
    def arrange_labels(cls, labels: Nest, options: Mapping[str, object]) -> dict[str, list[str]]:
        has_intents = isinstance(labels, Mapping) and "intents" in labels
        if has_intents and (none_label := options.get("none_label")) is not None:
            intents = with_none_last(label_names(labels["intents"]), str(none_label))
            labels = {**labels, "intents": intents}
        return cls.check_labels(labels)

    def on_compiled(self) -> None:
        self.text_task.intents.target_form = "indices"

    def make_head(self, **settings: Any) -> Any:
        tags, dropout = self.text_task.slots.labels, head_dropout(self.config)
        self.slot_head = DenseHead(len(tags), dropout, **{**settings, "name": "slot_head"})
        self.slot_head.build((None, None, self.config.hidden_dim))
        self._track({INTENTS: 1.0, SLOTS: 1.0}, [INTENTS, SLOTS])
        return super().make_head(**settings)

    def apply_head(
        self, states: Tensor, mask: Tensor | None, packed: bool, training: bool | None
    ) -> Nest:
        return {
            INTENTS: self.head(self._pool(states, mask), training=training),
            SLOTS: self.slot_head(as_rows(states) if packed else states, training=training),
        }

    def class_logits(self, outputs: Nest) -> Tensor:
        return outputs[INTENTS]

    def _named_outputs(self, outputs: Nest) -> dict[str, Tensor]:
        named = super()._named_outputs(outputs)
        return {"scores": named.pop("scores"), "logits": outputs[SLOTS], **named}

    def tag_tuner(self) -> TagTuner:
        return TagTuner(self.text_task.slots, self.slot_head.output_dense, "slot_head")

    def default_loss(self) -> keras.Loss:
        return keras.losses.SparseCategoricalCrossentropy(from_logits=True)

    def _outputs_meaning(self) -> Outputs:
        return Outputs("one class", None)  # The two heads differ in width.
