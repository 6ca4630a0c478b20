"""A file for each task: what it accepts, its targets, decoding, scores, files and exports."""

from bert_blocks.config.bert_config import BertConfig
from bert_blocks.tasks.causal_lm import CausalLMTask
from bert_blocks.tasks.classification import ClassificationTask
from bert_blocks.tasks.embedding import EmbeddingTask
from bert_blocks.tasks.features import FeaturesTask
from bert_blocks.tasks.intent_slots import IntentSlotsTask
from bert_blocks.tasks.masked_lm import MaskedLMTask
from bert_blocks.tasks.multi_label import MultiLabelTask
from bert_blocks.tasks.pretraining import PretrainingTask
from bert_blocks.tasks.question_answering import AnsweringTask
from bert_blocks.tasks.regression import RegressionTask
from bert_blocks.tasks.seq2seq import Seq2SeqTask
from bert_blocks.tasks.shared.task import CAUSAL, ENCODER, ENCODER_DECODER, XLNET, Task
from bert_blocks.tasks.token_classification import TaggingTask

#: By name. `keras_bert_blocks.models.TASKS` has the Keras model of each.
TASKS: dict[str, type[Task]] = {
    task.name: task
    for task in (
        FeaturesTask,
        ClassificationTask,
        MultiLabelTask,
        RegressionTask,
        TaggingTask,
        AnsweringTask,
        MaskedLMTask,
        EmbeddingTask,
        PretrainingTask,
        CausalLMTask,
        Seq2SeqTask,
        IntentSlotsTask,
    )
}

_NEEDS = {CAUSAL: "a causal model, such as gpt2", ENCODER_DECODER: "a decoder, as in bart-base"}


def check_task(task: type[Task], config: BertConfig) -> None:
    """Refuses a network whose shape cannot do the task."""
    shapes = {CAUSAL: config.causal, ENCODER_DECODER: config.num_decoder_layers}
    shapes |= {XLNET: config.block == "xlnet", ENCODER: True}
    if (shape := next(name for name, fits in shapes.items() if fits)) in task.shapes:
        return
    if shape == ENCODER:
        raise ValueError(
            f"The task {task.name!r} needs {_NEEDS[task.shapes[0]]}. Received: a {config.family}."
        )
    able = ", ".join(name for name, other in TASKS.items() if shape in other.shapes)
    raise ValueError(f"{shape} cannot do the task {task.name!r}. Its tasks are {able}.")
