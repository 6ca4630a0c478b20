"""The record of readable tokens does not spell out the training data's rare characters."""

import types

import numpy as np
import tokenizers

from bert_blocks.tasks.shared.familiarity import readable_tokens


def test_parts_of_characters_are_readable_all_together():
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE({x: n for n, x in enumerate(alphabet)}, [])
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel()
    backend.decoder = tokenizers.decoders.ByteLevel()
    tokenizer = types.SimpleNamespace(backend=backend, special_token_ids=[])

    def readable(text):
        return readable_tokens(tokenizer, [np.array(backend.encode(text).ids)], 256).tolist()

    assert readable("call 王") == readable("call 李") != readable("call")
