"""Writes a folder that transformers or sentence-transformers loads."""

from __future__ import annotations

import contextlib
import json
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import keras
import numpy as np
import safetensors.numpy

from bert_blocks import checks
from bert_blocks.config.bert_config import FIELDS
from bert_blocks.storage import atomic
from bert_blocks.storage.atomic import PathLike
from bert_blocks.tasks.shared import fit_record
from keras_bert_blocks.checkpoints import sentence_transformers
from keras_bert_blocks.checkpoints import settings as translate
from keras_bert_blocks.checkpoints.families import FAMILIES
from keras_bert_blocks.checkpoints.source import model_weights, with_plain_table
from keras_bert_blocks.checkpoints.tensors import WEIGHTS_FILE, file_stamp

if TYPE_CHECKING:
    from keras_bert_blocks.models.task_model import TaskModel

_NOT_COMPUTATION = {"family", "pretraining", "recompute", "attention_dropout", "head_dropout"}
# What an earlier checkpoint in the same folder may have left, and a loader might prefer.
_STALE = re.compile(
    r"(pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?"
    r"|(tokenizer|tokenizer_config|special_tokens_map|added_tokens|vocab|modules|generation_config)\.json"
    r"|(config_sentence_transformers|sentence_bert_config)\.json"
    r"|vocab\.txt|merges\.txt|spiece\.model|spm\.model"
    r"|sentencepiece\.bpe\.model|(familiarity|fit_record)\.safetensors"
)


def check_folder(folder: PathLike) -> None:
    """Refuses a folder whose config.json belongs to something else."""
    config = atomic.join(folder, "config.json")
    is_foreign = isinstance(place := atomic.locate(folder), Path) and place.is_file()
    if not is_foreign:
        atomic.check_destination(config)
    if not is_foreign and "config.json" in atomic.list_folder(folder):
        with atomic.local_file(config) as readable:
            is_foreign = not re.search(rb'model_type|"num_hidden_layers"', readable.read_bytes())
    if is_foreign:
        raise FileExistsError(f"{folder} exists and is not a checkpoint folder. Choose another.")


def check_heads(model: TaskModel) -> None:
    if len(model.text_task.parts) > 1:
        raise ValueError(
            f"No transformers class has all the heads of the task {model.task!r}. Save the model "
            'as a .keras file. For the encoder alone, use `build_bert(model, task="encoder")`.'
        )
    if model.config.head_dim is not None:
        raise ValueError(
            "No transformers class has attention with a `head_dim` of its own, as a model with "
            "pruned heads does. Save the model as a .keras file."
        )
    if _pools_mean(model) and model.config.summary_is_last:
        raise ValueError(
            'No standard library computes `pooling="mean"` with a head on a '
            f"{model.config.family}. Save the model as a .keras file."
        )


def _pools_mean(model: TaskModel) -> bool:
    """Whether the model has the head that only sentence-transformers has a place for."""
    has_plain_head = model.head is not None and not model.config.head_norm
    return has_plain_head and model.options.get("pooling") == "mean"


def _head(model: TaskModel) -> str | None:
    return None if _pools_mean(model) else model.task_class.transformers_head


def save_pretrained(model: TaskModel, folder: PathLike) -> None:
    check_heads(model)
    check_folder(folder)
    settings = _settings(model)
    files: dict[str, Any] = {"config.json": settings}
    if model.tokenizer is not None:
        files |= model.tokenizer.files(segments=model.config.num_segments > 1)
    if "generation" in model.options:
        generation = model.options["generation"] or {}
        files["generation_config.json"] = {**_token_ids(model), **generation}
    if model.task_class.output_kind == "vector":
        files |= sentence_transformers.embedder_files(
            model.options, model.config.hidden_dim, model.max_length
        )
    if _pools_mean(model):
        weights = model_weights(model).items()
        head = {name: _values(weight) for name, weight in weights if name.startswith("head/")}
        files |= sentence_transformers.mean_pooled_files(head, model.max_length)
        checks.announce(
            'transformers has no head with `pooling="mean"`, so it would load only the encoder. '
            "`SentenceTransformer(folder).encode` gives what `predict` does."
        )
    record = model.current_record().for_publishing()
    tensors = _tensors(model, settings["model_type"])
    # The folder may hold other things of the user's, so files are replaced one by one, though
    # only once all of them have been written.
    with contextlib.ExitStack() as stack:
        weights_file = stack.enter_context(atomic.atomic_path(atomic.join(folder, WEIGHTS_FILE)))
        safetensors.numpy.save_file(tensors, weights_file, {"format": "pt"})
        has_history = record.from_scratch or record.has_unknown_history
        has_threshold = record.threshold is not None or record.probability_threshold is not None
        has_rules = record.synonyms or record.intent_slots or has_threshold
        has_settings = record.on_pairs or record.export_defaults
        if has_history or has_rules or has_settings or record.familiarity:
            record.stamp = file_stamp(weights_file)
            files[fit_record.FILE] = record.to_bytes()
        for name, content in files.items():
            partial = stack.enter_context(atomic.atomic_path(atomic.join(folder, name)))
            if isinstance(content, bytes):
                partial.write_bytes(content)
            else:
                partial.write_text(json.dumps(content, indent=2) + "\n", "utf-8")
    for name in atomic.list_folder(folder):
        if _STALE.fullmatch(name) and name not in (*files, WEIGHTS_FILE):
            atomic.remove_file(atomic.join(folder, name))


def _token_ids(model: TaskModel) -> dict[str, Any]:
    """What transformers needs to find the ends of sequences."""
    config, tokenizer = model.config, model.tokenizer
    ids = {}
    if config.num_decoder_layers:
        ids["decoder_start_token_id"] = config.decoder_start_token_id
    if tokenizer is None or not (config.causal or config.num_decoder_layers):
        return ids
    start = next(iter(tokenizer.template.start), tokenizer.end_token_id)
    ends = {"eos_token_id": tokenizer.end_token_id, "pad_token_id": tokenizer.pad_token_id}
    return {**ids, **ends, "bos_token_id": start}


def _reads_pooler(model: TaskModel) -> bool:
    return model.reads_summary or model.head is None or _has_sentence_head(model)


def _has_sentence_head(model: TaskModel) -> bool:
    """Whether the model has a sentence head, and its family's transformers class has one too."""
    heads = FAMILIES[model.config.family].heads.get("ForMaskedLM", ())
    return bool(model.options.get("sentence_task")) and "sentence_head/dense" in heads


def _settings(model: TaskModel) -> dict[str, Any]:
    """Finds a family that computes the same as the model, trying its own first."""
    config = model.config
    pad_token_id = model.tokenizer.pad_token_id if model.tokenizer else 0
    ignored = _NOT_COMPUTATION | (set() if _reads_pooler(model) else {"pooler", "summary_token"})
    ignored |= set() if model.reads_summary else {"hidden_head", "head_activation"}
    ignored |= {"max_sequence_length", "num_segments"} if config.block == "xlnet" else set()
    ignored |= {"attention_pattern"}  # This is written layer by layer, and may read back shorter.
    ignored |= {"token_codes", "refined_tokens"}  # The folder holds the vectors they stand for.
    obstacles = []
    for model_type in (config.family, *FAMILIES):
        settings = translate.from_config(config, model_type, pad_token_id)
        try:
            again = translate.to_config(settings, "the model")
        except ValueError:
            continue
        different = [
            f for f in FIELDS if f not in ignored and getattr(again, f) != getattr(config, f)
        ]
        needs_gelu = "mask_rate" in model.options and FAMILIES[model_type].gelu_in_head
        if needs_gelu and config.activation != "gelu":
            different.append("activation")
        if not different:
            break
        obstacles.append(different)
    else:
        fields = ", ".join(f"{name}={getattr(config, name)!r}" for name in min(obstacles, key=len))
        raise ValueError(
            f"No transformers class computes this model, because of {fields}. "
            "Use `model.save` to keep it as a .keras file."
        )
    family, problem_type = FAMILIES[model_type], model.task_class.problem_type
    is_discriminator = model.options.get("replaced_tokens") and model_type == "electra"
    has_more_heads = is_discriminator or _has_sentence_head(model)
    head = "ForPreTraining" if has_more_heads else _head(model) or "Model"
    settings["architectures"] = [family.class_name + family.class_endings.get(head, head)]
    settings |= _token_ids(model)
    if family.pooling:
        settings[family.pooling] = model.options["pooling"] if problem_type else "mean"
    if problem_type:
        settings["problem_type"] = problem_type
    if "cross_encoder_activation" in model.options:
        settings |= sentence_transformers.cross_encoder_settings(model.options)
    if problem_type or model.labels:
        labels = list(model.labels or ["LABEL_0"])
        settings["id2label"] = dict(enumerate(labels))
        settings["label2id"] = {label: index for index, label in enumerate(labels)}
    own = {**model.options, "max_length": model.max_length}
    return settings | {translate.OWN_KEY: own}


def _values(weight: keras.Variable) -> np.ndarray:
    return keras.ops.convert_to_numpy(weight).astype("float32")


def _tensors(model: TaskModel, model_type: str) -> dict[str, np.ndarray]:
    family, head = FAMILIES[model_type], _head(model)
    tensors, left_out = {}, set()
    for name, weight in with_plain_table(model_weights(model), model).items():
        if name.startswith("pooler/") and not _reads_pooler(model):
            continue
        if name.startswith("head/") and _pools_mean(model):
            continue
        if not (names := family.tensor_names(name, head)):
            left_out.add(name.partition("/")[0])
            continue
        parts = family.split(name, names, _values(weight), model.config.num_heads)
        for stored, part in zip(names, parts, strict=True):
            tensor_name = stored if head else stored.removeprefix(family.prefix)
            tensors[tensor_name] = np.ascontiguousarray(part)
    for layer in sorted(left_out):
        checks.announce(
            f"transformers has no `{layer}` for this model, so the folder leaves it out. "
            "`model.save` keeps it."
        )
    if not model.config.tie_embeddings:  # transformers then unties the biases too.
        tensors |= {
            copy: tensors[name]
            for copy, name in family.copies.items()
            if name in tensors and copy not in tensors and head
        }
    return tensors
