"""Writes a folder that transformers or sentence-transformers loads."""

import contextlib
import json
import re
from pathlib import Path
from typing import Any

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
from keras_bert_blocks.checkpoints.families import FAMILIES, HEADS
from keras_bert_blocks.checkpoints.source import model_weights
from keras_bert_blocks.checkpoints.tensors import WEIGHTS_FILE, file_stamp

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
    if isinstance(place := atomic.locate(folder), Path) and place.is_file():
        raise FileExistsError(f"{folder} exists and is not a checkpoint folder. Choose another.")
    atomic.check_destination(config)
    if "config.json" in atomic.list_folder(folder):
        with atomic.local_file(config) as readable:
            if not re.search(rb'model_type|"num_hidden_layers"', readable.read_bytes()):
                raise FileExistsError(
                    f"{folder} exists and is not a checkpoint folder. Choose another."
                )


def check_heads(model: keras.Model) -> None:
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


def _pools_mean(model: keras.Model) -> bool:
    """Whether it has the head that only sentence-transformers has a place for."""
    has_plain_head = model.head is not None and not model.config.head_norm
    return has_plain_head and model.options.get("pooling") == "mean"


def _head(model: keras.Model) -> str | None:
    return None if _pools_mean(model) else HEADS.get(model.task)


def save_pretrained(model: keras.Model, folder: PathLike) -> None:
    check_heads(model)
    check_folder(folder)
    settings = _settings(model)
    files: dict[str, Any] = {"config.json": settings}
    if model.tokenizer is not None:
        files |= model.tokenizer.files(segments=model.config.num_segments > 1)
    if "generation" in model.options:
        files["generation_config.json"] = _token_ids(model) | dict(
            model.options["generation"] or {}
        )
    if model.task == "embedding":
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
        if record.familiarity or record.on_pairs or record.export_defaults:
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


def _token_ids(model: keras.Model) -> dict[str, Any]:
    """What transformers needs to find the ends of sequences."""
    config, tokenizer = model.config, model.tokenizer
    ids = (
        {"decoder_start_token_id": config.decoder_start_token_id}
        if config.num_decoder_layers
        else {}
    )
    if tokenizer is None or not (config.causal or config.num_decoder_layers):
        return ids
    start = next(iter(tokenizer.template.start), tokenizer.end_token_id)
    ends = {"eos_token_id": tokenizer.end_token_id, "pad_token_id": tokenizer.pad_token_id}
    return {**ids, **ends, "bos_token_id": start}


def _reads_pooler(model: keras.Model) -> bool:
    return model.reads_summary or model.head is None or _has_sentence_head(model)


def _has_sentence_head(model: keras.Model) -> bool:
    """Whether it has one that its family's transformers class has too."""
    heads = FAMILIES[model.config.family].heads.get("ForMaskedLM", ())
    return bool(model.options.get("sentence_task")) and "sentence_head/dense" in heads


def _settings(model: keras.Model) -> dict[str, Any]:
    """Finds a family that computes the same as the model, trying its own first."""
    config = model.config
    pad_token_id = model.tokenizer.pad_token_id if model.tokenizer else 0
    ignored = _NOT_COMPUTATION | (set() if _reads_pooler(model) else {"pooler", "summary_token"})
    ignored |= set() if model.reads_summary else {"hidden_head", "head_activation"}
    ignored |= {"max_sequence_length", "num_segments"} if config.block == "xlnet" else set()
    ignored |= {"attention_pattern"}  # It is written out layer by layer, and may read back shorter.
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
    judges = model.options.get("replaced_tokens") and model_type == "electra"
    head = "ForPreTraining" if judges or _has_sentence_head(model) else _head(model) or "Model"
    settings["architectures"] = [
        FAMILIES[model_type].class_name + FAMILIES[model_type].class_endings.get(head, head)
    ]
    settings |= _token_ids(model)
    if key := FAMILIES[model_type].pooling:
        settings[key] = (
            model.options["pooling"] if model.task in translate.PROBLEM_TYPES else "mean"
        )
    if model.task in translate.PROBLEM_TYPES:
        settings["problem_type"] = translate.PROBLEM_TYPES[model.task]
    if model.task == "regression":
        settings |= sentence_transformers.cross_encoder_settings(model.options)
    if model.label_use != "unused":
        labels = list(model.labels or ["LABEL_0"])
        settings["id2label"] = dict(enumerate(labels))
        settings["label2id"] = {label: index for index, label in enumerate(labels)}
    own = {**model.options, "max_length": model.max_length}
    return settings | {translate.OWN_KEY: own}


def _values(weight: keras.Variable) -> np.ndarray:
    return keras.ops.convert_to_numpy(weight).astype("float32")


def _tensors(model: keras.Model, model_type: str) -> dict[str, np.ndarray]:
    family, head = FAMILIES[model_type], _head(model)
    tensors, left_out = {}, set()
    for name, weight in model_weights(model).items():
        if name.startswith("pooler/") and not _reads_pooler(model):
            continue
        if name.startswith("head/") and _pools_mean(model):
            continue
        if not (names := family.tensor_names(name, head)):
            left_out.add(name.partition("/")[0])
            continue
        parts = family.split(name, names, _values(weight), model.config.num_heads)
        for stored, part in zip(names, parts, strict=True):
            tensors[stored if head else stored.removeprefix(family.prefix)] = np.ascontiguousarray(
                part
            )
    for part in sorted(left_out):
        checks.announce(
            f"transformers has no `{part}` for this model, so the folder leaves it out. "
            "`model.save` keeps it."
        )
    if not model.config.tie_embeddings:  # transformers then unties the biases too.
        tensors |= {
            copy: tensors[name]
            for copy, name in family.copies.items()
            if name in tensors and copy not in tensors and head
        }
    return tensors
