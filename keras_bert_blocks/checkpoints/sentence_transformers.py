"""Translates sentence-transformers' files to and from the options of embedders and rerankers."""

from typing import Any

import numpy as np
import safetensors.numpy

from bert_blocks import checks
from bert_blocks.storage.damage import reading
from bert_blocks.storage.hub import Repository
from bert_blocks.tasks.shared.whole_text import MEAN_LENGTH
from keras_bert_blocks.checkpoints.families.family import Settings

_MODEL_FILE = "config_sentence_transformers.json"
_POOLING_FLAGS = {
    "cls": "pooling_mode_cls_token",
    "mean": "pooling_mode_mean_tokens",
    "max": "pooling_mode_max_tokens",
    "mean_sqrt_len": "pooling_mode_mean_sqrt_len_tokens",
}
_CARRIED = ("truncate_dim", "prompts", "similarity_fn_name")
_NOT_APPLIED = ("processing_kwargs", "query_length", "document_length", "query_expansion")
_IDENTITY = "torch.nn.modules.linear.Identity"
_SIGMOID = "torch.nn.modules.activation.Sigmoid"
_HEAD_FOLDER = "3_Dense"
_KERNEL, _BIAS = "head/output_dense/kernel", "head/output_dense/bias"


def is_embedder(repository: Repository) -> bool:
    modules = repository.read_json("modules.json", list) or ()
    return any(module["type"].endswith(".Pooling") for module in modules)


def read_embedder(repository: Repository) -> Settings:
    """Returns the task's options, `max_length` and `lowercase`, as a folder declares them."""
    pooling: Settings = {}
    normalize = False
    for module in repository.read_json("modules.json", list):
        kind = module["type"].rpartition(".")[2]
        if kind == "Pooling":
            pooling = repository.read_json(f"{module['path']}/config.json") or {}
        elif kind == "Normalize":
            normalize = True
        elif kind != "Transformer":
            raise ValueError(f"{repository.name} has a {kind} module, which is not supported.")
    if not (mode := _pooling_mode(pooling)):
        raise ValueError(
            f"{repository.name} must declare one pooling mode out of {', '.join(_POOLING_FLAGS)}."
        )
    model = repository.read_json(_MODEL_FILE) or {}
    text = repository.read_json("sentence_bert_config.json") or {}
    for name in filter(text.get, _NOT_APPLIED):
        checks.announce(f"{repository.name} sets {name}={text[name]!r}, which is not applied.")
    similarity = model.get("similarity_fn_name")
    return {
        "pooling": mode,
        "normalize": normalize,
        "truncate_dim": model.get("truncate_dim"),
        "prompts": _prompts(model, pooling, repository.name),
        "similarity_fn_name": None if similarity == "cosine" else similarity,
        "max_length": text.get("max_seq_length"),
        "lowercase": text.get("do_lower_case"),
    }


def _prompts(model: Settings, pooling: Settings, source: str) -> Settings | None:
    prompts = model.get("prompts") or {}
    if (default := model.get("default_prompt_name")) and prompts.get(default, True):
        raise ValueError(f"{source} puts a prompt before each text, which is not supported.")
    if not any(prompts.values()):
        return None
    if not pooling.get("include_prompt", True):
        checks.announce(
            f"{source} leaves its prompts out of the pooling, which is not supported, so they "
            "are dropped."
        )
        return None
    return {name: prompt or "" for name, prompt in prompts.items()}


def _pooling_mode(settings: Settings) -> str | None:
    modes = [key for key, on in settings.items() if key.startswith("pooling_mode_") and on]
    if mode := settings.get("pooling_mode"):
        modes = [mode] if isinstance(mode, str) else mode
    for pooling, flag in _POOLING_FLAGS.items():
        if modes in ([flag], [pooling], [flag.removeprefix("pooling_mode_")]):
            return pooling
    return None


def embedder_files(options: Settings, width: int, max_length: int) -> dict[str, Any]:
    """The JSON files that make a folder a sentence-transformers model."""
    modules = [("", "Transformer"), ("1_Pooling", "Pooling")]
    modules += [("2_Normalize", "Normalize")] * bool(options["normalize"])
    modules += [(_HEAD_FOLDER, "Dense")] * ("head" in options)
    flags = {flag: pooling == options["pooling"] for pooling, flag in _POOLING_FLAGS.items()}
    return {
        "modules.json": [
            {"idx": i, "name": str(i), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for i, (path, kind) in enumerate(modules)
        ],
        "1_Pooling/config.json": {"word_embedding_dimension": width, **flags},
        "sentence_bert_config.json": {"max_seq_length": max_length, "do_lower_case": False},
        _MODEL_FILE: {name: options[name] for name in _CARRIED if options.get(name)},
    }


def mean_pooled_files(head: dict[str, np.ndarray], max_length: int) -> dict[str, Any]:
    """The files, JSON or bytes, of a model whose `encode` gives a mean-pooled head's outputs."""
    inputs, outputs = head[_KERNEL].shape
    dense = {"in_features": inputs, "out_features": outputs, "activation_function": _IDENTITY}
    weight = np.ascontiguousarray(head[_KERNEL].T * MEAN_LENGTH)
    tensors = {"linear.weight": weight, "linear.bias": head[_BIAS]}
    return {
        **embedder_files({"pooling": "mean", "normalize": True, "head": True}, inputs, max_length),
        f"{_HEAD_FOLDER}/config.json": dense,
        f"{_HEAD_FOLDER}/model.safetensors": safetensors.numpy.save(tensors, {"format": "pt"}),
    }


def read_head(repository: Repository) -> dict[str, np.ndarray]:
    if (path := repository.find(name := f"{_HEAD_FOLDER}/model.safetensors")) is None:
        raise FileNotFoundError(f"{repository.name} lacks {name}. Copy it again.")
    with reading(path, anything=True):
        tensors = safetensors.numpy.load_file(path)
        return {_KERNEL: tensors["linear.weight"].T / MEAN_LENGTH, _BIAS: tensors["linear.bias"]}


def read_activation(repository: Repository, settings: Settings) -> str | None:
    """Finds what `CrossEncoder` applies to the outputs. Three places have held it over time."""
    declared = (
        (repository.read_json(_MODEL_FILE) or {}).get("activation_fn")
        or settings.get("sentence_transformers", {}).get("activation_fn")
        or settings.get("sbert_ce_default_activation_function")
    )
    if declared and declared.endswith(".Identity"):
        declared = None
    elif declared:
        checks.announce(
            f"sentence-transformers passes the scores of {repository.name} through {declared}. "
            "`predict` gives them before that, as transformers does."
        )
    elif "problem_type" not in settings and len(settings.get("id2label") or ()) == 1:
        declared = _SIGMOID  # `CrossEncoder`'s default for a model with one output.
    return declared


def cross_encoder_settings(options: Settings) -> Settings:
    """Keys for config.json, without which `CrossEncoder` would squash a regressor's values."""
    activation = options["cross_encoder_activation"] or _IDENTITY
    return {
        "sentence_transformers": {"activation_fn": activation},
        "sbert_ce_default_activation_function": activation,
    }
