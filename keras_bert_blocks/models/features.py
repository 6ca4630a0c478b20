"""The head and the loss of the task `encoder`."""

from bert_blocks.batches.rows import Nest
from bert_blocks.tasks.features import FeaturesTask
from keras_bert_blocks.layers.common import Tensor, serializable
from keras_bert_blocks.models.task_model import TaskModel


@serializable
class FeatureExtractor(TaskModel):
    """Gives `sequence_output` `[B, L, H]` and `pooled_output` `[B, H]`."""

    task_class = FeaturesTask

    def apply_head(
        self, states: Tensor, mask: Tensor | None, packed: bool, training: bool | None
    ) -> Nest:
        return {"sequence_output": states, "pooled_output": self.encoder.pool(states, mask)}
