import functools

import pytest

from keras_bert_blocks.text.graph import TokenizerLayer
from keras_bert_blocks.text.tokenizer import Tokenizer


@pytest.fixture(scope="session")
def layer_for():
    """Gives a preset's layer, which is built and traced only once."""
    return functools.cache(lambda preset: TokenizerLayer(Tokenizer.from_pretrained(preset)))
