"""Opens the files in which version 0.1.0 saved MobileBERT's and XLNet's layers."""

from typing import Any, Self

from keras_bert_blocks.layers.common import TracedBlock

_EVERY_LAYERS_ARGUMENTS = (
    "name",
    "trainable",
    "dtype",
    "activity_regularizer",
    "initializer_range",
)


class DropsUnusedArguments(TracedBlock):
    """A base whose `from_config` ignores the entries that the layer's constructor does not take.

    Version 0.1.0 saved MobileBERT's and XLNet's layers with all the options of the plain layers.
    """

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        taken = (*cls.config_fields, *_EVERY_LAYERS_ARGUMENTS)
        return super().from_config({name: config[name] for name in taken if name in config})
