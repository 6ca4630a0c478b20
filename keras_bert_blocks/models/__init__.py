"""The encoder, and for each task its head and its loss."""

from keras_bert_blocks.models.causal_lm import CausalLanguageModel
from keras_bert_blocks.models.classification import TextClassifier
from keras_bert_blocks.models.embedding import TextEmbedder
from keras_bert_blocks.models.features import FeatureExtractor
from keras_bert_blocks.models.intent_slots import IntentSlotsModel
from keras_bert_blocks.models.masked_lm import MaskedLanguageModel
from keras_bert_blocks.models.multi_label import MultiLabelClassifier
from keras_bert_blocks.models.pretraining import PretrainingModel
from keras_bert_blocks.models.question_answering import QuestionAnswerer
from keras_bert_blocks.models.regression import TextRegressor
from keras_bert_blocks.models.seq2seq import Seq2SeqModel
from keras_bert_blocks.models.task_model import TaskModel
from keras_bert_blocks.models.token_classification import TokenClassifier

#: The model for each `task` of `build_bert`.
TASKS: dict[str, type[TaskModel]] = {
    model.task: model
    for model in (
        FeatureExtractor,
        TextClassifier,
        MultiLabelClassifier,
        TextRegressor,
        TokenClassifier,
        QuestionAnswerer,
        MaskedLanguageModel,
        TextEmbedder,
        PretrainingModel,
        CausalLanguageModel,
        Seq2SeqModel,
        IntentSlotsModel,
    )
}
