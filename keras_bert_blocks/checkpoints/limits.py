"""Refuses sizes that the weights or the machine cannot back, before anything is built."""

import os

from bert_blocks.config.bert_config import BertConfig

MAX_LABELS = 1_000_000
_MAX_LAYERS = 1000  # A file's size sets no bound on layers that share their weights.
# A config that is only a little too large is built, and gets an error that names the weight.
_SPARE_VALUES, _SPARE_BLOCKS = 1_000_000, 8


def check_stored(source: str, config: BertConfig, labels: int, values: int, blocks: int) -> None:
    """`values` and `blocks` are the most numbers and layers that the stored weights could fill."""
    layers = config.num_layers + config.num_decoder_layers
    if layers > _MAX_LAYERS:
        raise ValueError(f"{source} declares {layers} layers, and the limit is {_MAX_LAYERS}.")
    distinct = config.num_groups if config.sharing == "all" else layers
    needed = config.count_params() + labels * config.hidden_dim
    if needed > 2 * values + _SPARE_VALUES or (
        distinct * config.num_feed_forwards > blocks + _SPARE_BLOCKS
    ):
        raise ValueError(
            f"{source} does not fit the model: its config asks for {needed:,} parameters in "
            f"{layers} layers, which is far more than its weights hold. Check that the two belong "
            "together, and that no override changes a size."
        )


def check_memory(source: str, config: BertConfig) -> None:
    """Refuses a model such as GPT-3, which would fill the machine's memory before it failed."""
    if "SC_PHYS_PAGES" in getattr(os, "sysconf_names", ()):
        needed = 4 * config.count_params()
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE")
        if needed > memory:
            raise ValueError(
                f"The model's weights need {needed // 10**9} GB, and this machine has "
                f"{memory / 1e9:.0f} GB. Check the sizes in {source}. `BertConfig.from_preset` "
                "describes a preset without building it."
            )
