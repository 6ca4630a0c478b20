import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from bert_blocks.batches.grids import Grid
from bert_blocks.batches.masking import Masker
from bert_blocks.batches.packing import pack
from bert_blocks.text.encoding import Encoding
from tests.helpers import tiny_tokenizer


@given(st.lists(st.integers(1, 12), min_size=1, max_size=12), st.booleans(), st.booleans())
def test_every_token_is_found_where_the_index_says(lengths, read_all, static):
    encodings = [Encoding(100 * row + np.arange(n)) for row, n in enumerate(lengths, 1)]
    reads = None if read_all else [np.arange(1, n, 2) for n in lengths]
    grid = Grid(len(lengths), 12, len(lengths)) if static else None
    x, found = pack(encodings, reads, grid and grid.deal(lengths), grid)
    assert x["padding_mask"].sum() == sum(lengths)
    assert x["token_ids"].size <= (12 if static else max(lengths)) * len(lengths)
    np.testing.assert_array_equal(x["token_ids"], 100 * x["sequence_ids"] + x["position_ids"])
    outputs = (
        x["token_ids"] if read_all else np.take_along_axis(x["token_ids"], x["read_positions"], 1)
    )
    for encoding, index in zip(encodings, found, strict=True):
        expected = encoding.token_ids if read_all else encoding.token_ids[1::2]
        np.testing.assert_array_equal(outputs.ravel()[index], expected)


def test_a_batch_of_sentences_holds_little_padding():
    lengths = np.random.default_rng(0).integers(4, 50, 32)
    x, _ = pack([Encoding(np.ones(n, "int32")) for n in lengths], None)
    assert x["padding_mask"].mean() > 0.9 > lengths.mean() / lengths.max() + 0.3


def test_masking_rates():
    tokenizer, random = tiny_tokenizer(), np.random.default_rng(0)
    (original,) = tokenizer.encode(["good [SEP] " * 100])
    masker, fates = Masker(tokenizer, 0.15), []
    for _ in range(400):
        masked, positions = masker(original, random)
        assert original.token_ids[positions].tolist() == [11] * 15
        assert set(np.flatnonzero(masked.token_ids != original.token_ids)) <= set(positions)
        fates += masked.token_ids[positions].tolist()
    assert min(fates) == tokenizer.mask_token_id  # No other special token is put in.
    assert abs(fates.count(4) / len(fates) - 0.8) < 0.02
    assert abs(fates.count(11) / len(fates) - 0.1) < 0.02
