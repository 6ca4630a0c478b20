"""Translates config.json to and from this package's terms."""

from bert_blocks.config.bert_config import BertConfig
from bert_blocks.generation.settings import HONOURED, NOT_IMPLEMENTED
from bert_blocks.storage.hub import Repository
from bert_blocks.tasks import TASKS
from bert_blocks.tasks.shared.task import Task
from keras_bert_blocks.checkpoints.families import FAMILIES
from keras_bert_blocks.checkpoints.families.family import Settings
from keras_bert_blocks.checkpoints.limits import MAX_LABELS
from keras_bert_blocks.checkpoints.tensors import open_tensors

#: The key in config.json under which `save_pretrained` keeps the task's options.
OWN_KEY = "keras_bert_blocks"
_ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_new": "gelu_approximate",
    "gelu_fast": "gelu_approximate",
    "gelu_pytorch_tanh": "gelu_approximate",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
    "tanh": "tanh",
}
# Settings that change the computation in ways that the encoder does not implement.
_ONLY_SUPPORTED = {
    "position_embedding_type": "absolute",
    "is_decoder": False,
    "add_cross_attention": False,
    "inner_group_num": 1,
    "pruned_heads": {},
    "quantization_config": None,
    "auto_map": None,
    "trigram_input": True,
    "use_bottleneck": True,
    "use_bottleneck_attention": False,
    "key_query_shared_bottleneck": True,
    "normalization_type": "no_norm",
}
# The families that are older than `model_type`, and a tensor that marks each.
_MARKS = {
    "bert": "encoder.layer.0.attention.self.query.weight",
    "roberta": "encoder.layer.0.attention.self.query.weight",
    "albert": "encoder.embedding_hidden_mapping_in.weight",
    "distilbert": "transformer.layer.0.attention.q_lin.weight",
    "gpt2": "wte.weight",
    "xlnet": "layer.0.rel_attn.q",
}


def read_settings(repository: Repository) -> Settings:
    settings = repository.read_json("config.json")
    if settings is None:
        raise FileNotFoundError(f"{repository.name} has no config.json, so it is no checkpoint.")
    if not settings.get("model_type"):
        settings["model_type"] = _infer_model_type(repository, settings)
    if settings["model_type"] == "bart":  # Where the two files differ, generation_config.json wins.
        generation = repository.read_json("generation_config.json") or {}
        if (start := generation.get("decoder_start_token_id")) is not None:
            return {**settings, "decoder_start_token_id": start}
    return settings


def _infer_model_type(repository: Repository, settings: Settings) -> str:
    tensors = open_tensors(repository, prefix="")
    found = [name for name, mark in _MARKS.items() if FAMILIES[name].prefix + mark in tensors]
    bare = [name for name, mark in _MARKS.items() if mark in tensors]
    if declared := "".join(settings.get("architectures") or ()):
        found = [name for name in found or bare if declared.startswith(FAMILIES[name].class_name)]
    elif not found:
        # Without their prefixes BERT and RoBERTa have the same names, but RoBERTa has one
        # segment and pads with 1.
        segments = tensors.get("embeddings.token_type_embeddings.weight")
        is_bert = segments and segments.shape[0] > 1 and not settings.get("pad_token_id")
        found = ["bert"] if "bert" in bare and is_bert else bare
    if len(found) != 1:
        raise ValueError(
            f"The config.json of {repository.name} has no `model_type`, and its tensors do not "
            f"settle it. Add the right one, if it is one of {', '.join(FAMILIES)}."
        )
    return found[0]


def to_config(settings: Settings, source: str) -> BertConfig:
    model_type = settings.get("model_type")
    if model_type not in FAMILIES:
        raise ValueError(
            f"{source} has the model type {model_type!r}, which is not supported. "
            f"The supported types are {', '.join(FAMILIES)}."
        )
    family = FAMILIES[model_type]
    repeated = {key: settings.get(family.settings[ours]) for key, ours in family.repeats.items()}
    for name, supported in (_ONLY_SUPPORTED | family.fixed | repeated).items():
        if settings.get(name) not in (supported, None) and name not in family.unread:
            raise ValueError(
                f"{source} sets {name}={settings[name]!r}, which changes the computation and is "
                "not supported. Use a checkpoint without it."
            )
    fields = {ours: settings[key] for ours, key in family.settings.items() if key in settings}
    for name in fields.keys() & {"activation", "head_activation"}:
        if fields[name] not in _ACTIVATIONS:
            raise ValueError(
                f"{source} uses the activation {fields[name]!r}, which is not supported. "
                f"The supported ones are {', '.join(_ACTIVATIONS)}."
            )
        fields[name] = _ACTIVATIONS[fields[name]]
    try:
        fields |= family.read(settings)
        if fields.get("intermediate_dim") is None and model_type == "gpt2":
            fields["intermediate_dim"] = 4 * fields.get("hidden_dim", family.defaults.hidden_dim)
        if family.counts_after_padding:
            fields["position_offset"] = offset = settings.get("pad_token_id", 1) + 1
            fields["max_sequence_length"] = fields.get("max_sequence_length", 512) - offset
        if model_type == "xlnet":  # XLNet has no limit on length, so a saved `max_length` holds.
            saved = settings.get(OWN_KEY, {}).get("max_length", 0)
            fields["max_sequence_length"] = max(saved, family.defaults.max_sequence_length)
        # A rate that only repeats `dropout` is left to follow it.
        if fields.get("attention_dropout") == fields.get("dropout"):
            fields["attention_dropout"] = None
        return family.defaults.replace(**{"head_dropout": family.defaults.head_dropout, **fields})
    except (TypeError, ValueError) as error:
        raise ValueError(f"The config.json of {source} is not usable: {error}") from error


def from_config(config: BertConfig, model_type: str, pad_token_id: int) -> Settings:
    family = FAMILIES[model_type]
    settings = {key: getattr(config, ours) for ours, key in family.settings.items()}
    for rate in ("attention_dropout", "head_dropout"):
        if getattr(config, rate) is None and rate in family.settings:
            settings[family.settings[rate]] = config.dropout
    for field in family.settings.keys() & {"activation", "head_activation"}:
        names = (name for name, ours in _ACTIVATIONS.items() if ours == getattr(config, field))
        settings[family.settings[field]] = next(names)
    settings |= family.write(config)
    if "conv_kernel_size" in settings:
        settings["conv_act"] = settings["hidden_act"]
    settings |= {key: getattr(config, ours) for key, ours in family.repeats.items()}
    if family.counts_after_padding and config.position_offset:
        settings["max_position_embeddings"] += config.position_offset
        pad_token_id = config.position_offset - 1
    return {"model_type": model_type, **settings, "pad_token_id": pad_token_id, "dtype": "float32"}


def find_task(settings: Settings) -> tuple[type[Task] | None, list[str] | None]:
    """The task and the labels that config.json declares."""
    architecture = "".join(settings.get("architectures") or ())
    if is_mean_pooled(settings):  # The class is the bare encoder's, since the head lies beside it.
        architecture = "ForSequenceClassification"
    tasks = [task for task in TASKS.values() if architecture.endswith(task.transformers_classes)]
    tasks += [
        task for task in TASKS.values() if architecture.endswith(task.transformers_head or ())
    ]
    if not tasks or not architecture.endswith("Classification"):
        return next(iter(tasks), None), None
    count = settings.get("num_labels", 3 if settings.get("model_type") == "bart" else 2)
    if count > MAX_LABELS:
        raise ValueError(f"config.json declares {count} labels, and the limit is {MAX_LABELS:,}.")
    names = settings.get("id2label") or {i: f"LABEL_{i}" for i in range(count)}
    labels = [str(names[key]) for key in sorted(names, key=int)]
    # Several tasks may share a class. Without a `problem_type`, a single output is a number.
    declared = [task for task in tasks if task.problem_type == settings.get("problem_type")]
    numeric = [task for task in tasks if task.output_kind == "values" and len(labels) == 1]
    return (declared or numeric or tasks)[0], labels


def is_mean_pooled(settings: Settings) -> bool:
    """Whether we wrote the folder, with a head that only sentence-transformers has a place for."""
    if FAMILIES[settings["model_type"]].pooling:
        return False
    return "problem_type" in settings and settings.get(OWN_KEY, {}).get("pooling") == "mean"


def read_generation(repository: Repository, settings: Settings) -> Settings | None:
    """The settings for `generate`. Older checkpoints keep them in config.json."""
    stored = repository.read_json("generation_config.json") or settings
    names = (*HONOURED, *NOT_IMPLEMENTED)
    found = {name: stored[name] for name in names if stored.get(name) is not None}
    own = settings.get(OWN_KEY, {})
    if "generation" in own and not own["generation"] and found.keys() <= {"eos_token_id"}:
        return own["generation"]  # The end token was written only for transformers' sake.
    return found or None
