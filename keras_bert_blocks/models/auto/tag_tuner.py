"""What an automatic fit does for a new tagging head, so that a few examples can teach it."""

import contextlib
from collections.abc import Iterator

import keras
import numpy as np

from bert_blocks.tasks.token_classification import TaggingTask
from keras_bert_blocks.models.auto.head_tuner import is_untrained
from keras_bert_blocks.training.any_optimizer import inner_optimizer, peak_rate
from keras_bert_blocks.training.distributed_model import DistributedModel
from keras_bert_blocks.training.optimizer import BertAdamW, Steering

# A head starts at random, and at the encoder's rate it would still be so when the run ends.
_HEAD_RATE, _MOST_SPEED = 3e-3, 15
_JOINING = 1.0  # In logits.


class TagTuner:
    """Works on the output `layer` that gives the logits of `task`'s tags."""

    def __init__(self, task: TaggingTask, layer: keras.layers.Dense, head_name: str) -> None:
        self.task, self.layer = task, layer
        #: The tags that `build_bert` has added to a trained head.
        self.untaught = task.model.fit_record.untaught.get(head_name, [])

    @property
    def is_new(self) -> bool:
        return is_untrained(self.layer)

    @contextlib.contextmanager
    def steering(self, model: DistributedModel) -> Iterator[None]:
        """Inside it the head learns faster, and each tag also learns from those like it.

        It is as if a tag's logit were that of its type plus that of its role, such as B or I. So
        "New York" teaches what a city looks like and, to every type, what a second word does. The
        weights stay those of a plain layer, which transformers can load.
        """
        optimizer, rate = inner_optimizer(model.optimizer), peak_rate(model.optimizer)
        if not isinstance(optimizer, BertAdamW) or not rate:  # The user has chosen otherwise.
            yield
            return
        speed = float(np.clip(_HEAD_RATE / rate, 1, _MOST_SPEED))
        own, steering = set(map(id, self.layer.weights)), Steering(speed, self._likeness())
        weights = enumerate(model.trainable_variables)
        optimizer.steering = {index: steering for index, weight in weights if id(weight) in own}
        model.trainer.forget_steps()
        try:
            yield
        finally:
            optimizer.steering = {}
            model.trainer.forget_steps()

    def _likeness(self) -> np.ndarray:
        """For each pair of tags: a half for having the same type, and a half for the same role."""
        grammar = self.task.grammar
        if not (grammar.needs >= 0).any():  # Plain tags all have one role, which says nothing.
            return np.eye(grammar.edge, dtype="float32")
        roles = np.array(grammar.roles)
        alike = [values[:, None] == values for values in (grammar.types, roles)]
        return np.mean(alike, axis=0, dtype="float32")

    def favour_whole_entities(self) -> None:
        """Makes it dearer to begin an entity, and cheaper to go on with one.

        Each word's logits are learnt without the tag before it, so where the model is unsure they
        cut a new name into several. The change goes into the bias, which every export has.
        """
        grammar = self.task.grammar
        goes_on = grammar.needs[:-1] >= 0
        if self.task.decodes_sequences and goes_on.any():
            shift = _JOINING * np.where(goes_on, 1, -1) * (grammar.types >= 0)
            if self.untaught:  # The other tags have had this already.
                shift = shift * np.isin(list(self.task.labels), self.untaught)
            self.layer.bias.assign(keras.ops.convert_to_numpy(self.layer.bias) + shift)
