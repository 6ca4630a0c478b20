"""`build_bert`, the front door."""

import os
import re
from collections.abc import Iterable, Mapping
from itertools import zip_longest
from typing import Any, Literal, TypeAlias, overload

import keras

from bert_blocks import checks
from bert_blocks.batches.rows import Nest
from bert_blocks.config.bert_config import FIELDS, BertConfig
from bert_blocks.config.presets import PRESETS
from bert_blocks.storage.atomic import PathLike
from bert_blocks.storage.hub import Repository
from bert_blocks.tasks import check_task
from bert_blocks.tasks.classification import ClassificationTask
from bert_blocks.tasks.shared.fit_record import FitRecord
from bert_blocks.tasks.shared.labels import label_lists, label_names
from bert_blocks.tasks.shared.new_labels import NEW
from bert_blocks.tasks.shared.task import Task
from bert_blocks.text.new_tokens import check_new_tokens, with_tokens
from bert_blocks.text.tags import TagScheme
from bert_blocks.text.tokenizer import Tokenizer
from keras_bert_blocks.checkpoints.backbones import Backbone, is_backbone
from keras_bert_blocks.checkpoints.families import FAMILIES
from keras_bert_blocks.checkpoints.google_files import find_prefix
from keras_bert_blocks.checkpoints.google_reader import GoogleCheckpoint
from keras_bert_blocks.checkpoints.growth import stored_sizes
from keras_bert_blocks.checkpoints.limits import check_memory
from keras_bert_blocks.checkpoints.reader import Checkpoint
from keras_bert_blocks.checkpoints.source import LabelOrder, ModelSource, Source
from keras_bert_blocks.models import TASKS
from keras_bert_blocks.models.classification import TextClassifier
from keras_bert_blocks.models.embedding import TextEmbedder
from keras_bert_blocks.models.encoder import BertEncoder, check_lora_rank
from keras_bert_blocks.models.features import FeatureExtractor
from keras_bert_blocks.models.generating import GeneratingModel
from keras_bert_blocks.models.intent_slots import IntentSlotsModel
from keras_bert_blocks.models.keras_file import load_keras_file
from keras_bert_blocks.models.masked_lm import MaskedLanguageModel
from keras_bert_blocks.models.multi_label import MultiLabelClassifier
from keras_bert_blocks.models.pretraining import PretrainingModel
from keras_bert_blocks.models.question_answering import QuestionAnswerer
from keras_bert_blocks.models.replaced_tokens import ReplacedTokenModel
from keras_bert_blocks.models.task_model import TaskModel
from keras_bert_blocks.models.token_classification import TokenClassifier
from keras_bert_blocks.models.whole_text import WholeTextModel

_OPTIONS = dict.fromkeys(
    name for model in TASKS.values() for name in model.task_class.default_options
)
_ARGUMENTS = [
    *("task", "labels", "pretrained", "tokenizer", "max_length", "dtype", "revision"),
    *("lora_rank", "add_tokens", "values", "synonyms"),
]
#: What other libraries call `build_bert`'s arguments.
_FOREIGN_NAMES = {
    **{key: f"`{ours}`" for ours, key in FAMILIES["albert"].settings.items()},
    **dict.fromkeys(("num_classes", "n_classes", "num_labels", "classes", "id2label"), "`labels`"),
    **dict.fromkeys(("max_len", "maxlen", "max_seq_length", "sequence_length"), "`max_length`"),
    **dict.fromkeys(("learning_rate", "lr"), "`model.compile(learning_rate=...)`"),
    **dict.fromkeys(("checkpoint_path", "config_path", "from_tf", "from_pt"), "told by `source`"),
    **dict.fromkeys(("vocab_file", "vocab_path"), "`tokenizer`"),
    "trainable": "`model.encoder.trainable`",
    "load_weights": "`pretrained`",
}

Origin: TypeAlias = PathLike | BertConfig | keras.Model


@overload
def build_bert(source: Origin, *, task: Literal["classification"], **kw: Any) -> TextClassifier: ...
@overload
def build_bert(
    source: Origin, *, task: Literal["multi_label"], **kw: Any
) -> MultiLabelClassifier: ...
@overload
def build_bert(source: Origin, *, task: Literal["embedding"], **kw: Any) -> TextEmbedder: ...
@overload
def build_bert(
    source: Origin, *, task: Literal["token_classification"], **kw: Any
) -> TokenClassifier: ...
@overload
def build_bert(
    source: Origin, *, task: Literal["question_answering"], **kw: Any
) -> QuestionAnswerer: ...
@overload
def build_bert(source: Origin, *, task: Literal["masked_lm"], **kw: Any) -> MaskedLanguageModel: ...
@overload
def build_bert(source: Origin, *, task: Literal["pretraining"], **kw: Any) -> PretrainingModel: ...
@overload
def build_bert(
    source: Origin, *, task: Literal["causal_lm", "seq2seq"], **kw: Any
) -> GeneratingModel: ...
@overload
def build_bert(source: Origin, *, task: Literal["intent_slots"], **kw: Any) -> IntentSlotsModel: ...
@overload
def build_bert(source: Origin, *, task: str = ..., **kw: Any) -> TaskModel: ...
def build_bert(
    source: Origin,
    *,
    task: str = "encoder",
    labels: Nest = None,
    pretrained: bool = True,
    tokenizer: Tokenizer | PathLike | None = None,
    max_length: int | None = None,
    dtype: str | keras.DTypePolicy | None = None,
    revision: str | None = None,
    lora_rank: int | None = None,
    add_tokens: Iterable[str] = (),
    values: Mapping[str, Iterable[str]] | None = None,
    synonyms: Mapping[str, str] | None = None,
    **overrides: Any,
) -> TaskModel:
    """Builds a compiled Keras model that takes text.

    Args:
        source: A preset (see `list_presets`), a Hugging Face Hub id, a checkpoint folder, the
            prefix of one of Google's checkpoints, a `.keras` file, a `BertConfig`, a KerasHub
            backbone, or a model or an encoder of this package. Weights are copied, not shared.
        task: `"encoder"`, `"classification"`, `"multi_label"`, `"regression"`,
            `"token_classification"`, `"intent_slots"`, `"question_answering"`, `"masked_lm"`,
            `"embedding"`, `"pretraining"`, `"causal_lm"`, `"seq2seq"`, or `"auto"` for the
            source's own.
        labels: The names, or a count. For `"intent_slots"`, a dict of `"intents"` and `"slots"`.
            The source's head is kept if they are left out, are its own names in any order or
            case, or are as many as its unnamed outputs. With further names beside its own, it is
            kept too, and `fit` teaches it those.
        pretrained: `False` gives random weights. With a preset it needs no network, and so
            brings no tokenizer.
        tokenizer: A `Tokenizer`, or where to load one from, in place of the source's.
        max_length: The most tokens in a sequence.
        dtype: A Keras dtype policy, such as `"mixed_bfloat16"`, or `"auto"` for that one where the
            device computes it natively, and float32 elsewhere.
        revision: A branch, tag or commit on the Hub.
        lora_rank: Trains only the head and an adapter of this rank, such as 8, on each dense layer.
            Exports and copies merge the adapters, and a `.keras` file keeps them.
        add_tokens: Strings that each become one token, whose row starts as its old pieces' mean.
        values: For a model with slots, more values of each type, as in `{"city": ["Oslo"]}`.
            `fit(epochs="auto")` swaps them into the examples.
        synonyms: The `Entity.value` for each spelling, as in `{"NYC": "New York"}`.
        **overrides: Fields of `BertConfig`, such as `num_layers=4` or `dropout=0`, and the task's
            options, such as `long_text="windows"` or `pooling="mean"`. A `max_sequence_length`
            above the source's extends its positions, and is then the default `max_length`.
            A classifier's `none_label="other"` names the label of examples to turn away.

    Example:

    ```python
    model = build_bert("bert-tiny", task="classification", labels=["negative", "positive"])
    model.fit(["Dull.", "A wonderful film."], ["negative", "positive"], epochs=2)
    model.classify("Wonderful.").label
    ```
    """
    # Cheap checks come first, so that a typing mistake does not cost a download.
    checks.check_choice("task", task, [*TASKS, "auto"])
    checks.check_keywords(overrides, [*FIELDS, *_OPTIONS, *_ARGUMENTS], _FOREIGN_NAMES)
    add_tokens = check_new_tokens(() if add_tokens is None else add_tokens)
    dtype = dtype if dtype == "auto" else keras.dtype_policies.get(dtype)
    origin = _open_source(source, pretrained, revision)
    model_class = TASKS[origin.task.name if task == "auto" else task]
    task_class = model_class.task_class
    config = origin.config.replace(**{k: v for k, v in overrides.items() if k in FIELDS})
    check_task(task_class, config)
    check_memory(origin.name, config)
    check_lora_rank(lora_rank, config)

    options = origin.settings(task_class)
    earlier_none_label = options.get("none_label")
    labels, were_moved = _place_none_label(origin, model_class, labels, options, overrides)
    use_head, labels, label_orders = _match_head(origin, task_class, labels)
    labels = model_class.check_labels(labels)
    if not (use_head and pretrained):
        options |= task_class.new_head_options
    inherited_length = options.pop("max_length", None)
    loads_weights = pretrained and not isinstance(source, BertConfig)
    if loads_weights and config.max_sequence_length > origin.config.max_sequence_length:
        inherited_length = config.max_sequence_length
    if max_length is None and inherited_length:
        max_length = min(inherited_length, config.max_sequence_length)
    if tokenizer is None:
        tokenizer = origin.tokenizer()
    else:
        if not isinstance(tokenizer, Tokenizer):
            tokenizer = Tokenizer.from_pretrained(tokenizer)
        if loads_weights:
            _check_vocabulary(origin, tokenizer)
    if add_tokens:
        config, tokenizer = _add_tokens(origin, config, tokenizer, add_tokens)
    if tokenizer is not None and task_class.default_options["long_text"] == "head":
        options.setdefault("long_text", tokenizer.keep)
    given = {name: value for name, value in overrides.items() if name not in FIELDS}
    has_pooling = issubclass(model_class, WholeTextModel)
    preset = PRESETS.get(source) if isinstance(source, str) else None
    if has_pooling and (pooling := preset.pooling if preset else origin.pooling):
        options["pooling"] = pooling
    options = task_class.choose_options(config, options, given)
    if has_pooling:  # A head that was trained on another summary of the text is of no use.
        use_head &= options["pooling"] == (origin.pooling or "cls")
    max_length = model_class.check_length(config, tokenizer, max_length, options)

    if options.get("replaced_tokens"):
        model_class = ReplacedTokenModel

    if loads_weights:
        stored = stored_sizes(origin.config, config, bool(add_tokens))
        origin.open(stored, sum(map(len, label_lists(labels))) if use_head else 0)
    encoder = BertEncoder(config, lora_rank=lora_rank, dtype=dtype, initialize=not loads_weights)
    model = model_class(
        encoder, tokenizer=tokenizer, labels=labels, max_length=max_length, options=options
    )
    if loads_weights:
        origin.load_into(model, label_orders, use_head)
    else:
        model.fit_record.from_scratch = True
    record = model.fit_record
    if not (use_head and task_class.has_tags):  # These describe another head's slots.
        record.intent_slots, record.values, record.synonyms = {}, {}, {}
    elif record.intent_slots or record.values:
        _rename_slots(record, origin.labels, model.labels, label_orders)
    _note_new_labels(model, origin, label_orders if use_head and loads_weights else None)
    if not use_head or model.text_task.none_label != earlier_none_label:
        record.forget_rejection()
    if isinstance(classifier := model.text_task.parts[0], ClassificationTask):
        classifier.labels_were_moved = were_moved
    model.text_task.note_lists(values, synonyms)
    return model


def _note_new_labels(model: TaskModel, origin: Source, orders: list[LabelOrder] | None) -> None:
    """`orders` is `None` if the source's heads were not kept."""
    record = model.fit_record
    if orders is None:
        record.untaught = {}
        return
    for head, names, order in zip(
        model.head_names, label_lists(model.labels), orders, strict=False
    ):
        if new := [name for name, column in zip(names, order or (), strict=False) if column == NEW]:
            record.untaught[head] = [*record.untaught.get(head, ()), *new]
            checks.announce(
                f"The labels {new} are new to {origin.name}, so it gives only its old answers "
                "until it is trained on them."
            )


def _rename_slots(record: FitRecord, old: Nest, new: Nest, orders: list[LabelOrder]) -> None:
    """A kept head's labels may be spelt anew, and the record must then use the new names."""
    renamed = [
        {
            before[n]: name
            for n, name in zip(order or range(len(after)), after, strict=True)
            if n != NEW
        }
        for before, after, order in zip_longest(label_lists(old), label_lists(new), orders)
    ]
    intents, tags = renamed if len(renamed) == 2 else ({}, renamed[0])
    old_tags, new_tags = TagScheme(list(tags)).tags, TagScheme(list(tags.values())).tags
    types = {old_tags[a].type: new_tags[b].type for a, b in tags.items() if new_tags[b].role != "O"}
    record.rename(intents, types)


def _place_none_label(
    origin: Source,
    model_class: type[TaskModel],
    labels: Nest,
    inherited: dict[str, Any],
    given: dict[str, Any],
) -> tuple[Nest, bool]:
    """Returns the labels with any none label last, and whether that has moved one of them.

    The source's none label is taken out of `inherited` if the new labels are for another job.
    """
    none_label = (inherited | given).get("none_label")
    if none_label is None or not model_class.task_class.has_classes:
        return labels, False
    options = model_class.task_class.check_options({"none_label": none_label})
    listed = _match_head(origin, model_class.task_class, None)[1] if labels is None else labels
    arranged = model_class.arrange_labels(listed, options)
    before, after = (label_lists(x)[0] for x in (model_class.check_labels(listed), arranged))
    if "none_label" not in given and set(before).isdisjoint(label_lists(origin.labels)[0]):
        del inherited["none_label"]
        return labels, False
    return arranged, before != after[: len(before)]


def _add_tokens(
    origin: Source, config: BertConfig, tokenizer: Tokenizer | None, tokens: list[str]
) -> tuple[BertConfig, Tokenizer]:
    if tokenizer is None:
        raise ValueError(f"`add_tokens` needs a tokenizer, and {origin.name} brings none.")
    TaskModel.check_length(config, tokenizer, None, {})  # The tokenizer must fit the old table.
    tokenizer, origin.new_tokens = with_tokens(tokenizer, tokens)
    size = max(config.vocabulary_size, tokenizer.vocabulary_size)
    # A quantized table has no codes for new tokens, so it gives way to the vectors it stands for.
    return config.replace(vocabulary_size=size, token_codes=None, refined_tokens=0), tokenizer


def _check_vocabulary(origin: Source, tokenizer: Tokenizer) -> None:
    """Refuses another vocabulary. A few tokens may differ, as when spare ones have been renamed."""
    try:
        own = origin.tokenizer()
    except ValueError:  # The source's own is damaged, which may be why another was given.
        return
    theirs = tokenizer.backend.get_vocab().items()
    if own and len(theirs & own.backend.get_vocab().items()) < len(theirs) / 2:
        raise ValueError(
            f"`tokenizer` has another vocabulary than {origin.name} was trained on, so "
            "its weights would mean nothing. Pass `pretrained=False` to train from scratch."
        )


def own_labels(source: Origin, task: str) -> Nest:
    """The labels of the source's head, if it has one that suits `task`."""
    return _match_head(_open_source(source, True, None), TASKS[task].task_class, None)[1]


def _open_source(source: Origin, pretrained: bool, revision: str | None) -> Source:
    is_path = isinstance(source, str | os.PathLike)
    is_file = is_path and str(source).endswith(".keras")
    if revision is not None and (is_file or not is_path):
        raise ValueError("`revision` only applies to a preset or a Hub id.")
    if isinstance(source, BertConfig):
        return Source("the config", source)
    if isinstance(source, TaskModel):
        return ModelSource(source, f"the model {source.name!r}")
    if isinstance(source, BertEncoder):
        whole = FeatureExtractor(source, tokenizer=source.known_tokenizer, compile=False)
        return ModelSource(whole, f"the encoder {source.name!r}")
    if is_backbone(source):
        return Backbone(source)
    if not is_path:
        raise TypeError(
            "`source` must be a preset's name, a Hub id, a path, a BertConfig, a model from "
            "`build_bert`, or the BertEncoder inside a model of your own. "
            f"Received: {type(source).__name__}"
        )
    if is_file:
        return ModelSource(load_keras_file(source, compile=False), str(source))
    if source in PRESETS and not pretrained:
        return Source(source, BertConfig.from_preset(source))
    if source not in PRESETS and revision is None and (prefix := find_prefix(source)):
        return GoogleCheckpoint(prefix)
    return Checkpoint(Repository(source, revision))


def _match_head(
    origin: Source, task: type[Task], labels: Nest
) -> tuple[bool, Nest, list[LabelOrder]]:
    """Returns whether the source's heads fit, the labels, and the order of each one's outputs."""
    ours, theirs = (each.transformers_head or each.name for each in (task, origin.task))
    if task.scores_vocabulary:  # Checkpoints often have such a head without declaring it.
        return ours == theirs or isinstance(origin, Checkpoint), labels, []
    if ours != theirs or (task.output_kind == "values") != (origin.task.output_kind == "values"):
        return False, labels, []
    if labels is None:
        return True, origin.labels, []
    if not isinstance(origin.labels, dict):
        fits, names, order = _match_labels(
            labels, origin.labels or ["0"], task.output_kind != "values"
        )
        return fits, names, [order]
    labels = TASKS[task.name].check_labels(labels)
    matches = [_match_labels(labels[part], own, True) for part, own in origin.labels.items()]
    if not all(fits for fits, _, _ in matches):
        return False, labels, []
    return True, labels, [order for _, _, order in matches]


def _match_labels(
    labels: Nest, own: list[str], may_add: bool
) -> tuple[bool, list[str], LabelOrder]:
    names = label_names(labels)
    if not isinstance(labels, Iterable):  # A count.
        return (True, own, None) if len(names) == len(own) else (False, names, None)
    is_unnamed = all(re.fullmatch(rf"(LABEL_)?{index}", name) for index, name in enumerate(own))
    if len(names) == len(own) or (may_add and len(names) > len(own)):
        for spell in (str, str.casefold):
            wanted, columns = list(map(spell, names)), {spell(x): n for n, x in enumerate(own)}
            if len(columns) == len(own) and all(wanted.count(name) == 1 for name in columns):
                return True, names, [columns.get(name, NEW) for name in wanted]
    return is_unnamed and len(names) == len(own), names, None
