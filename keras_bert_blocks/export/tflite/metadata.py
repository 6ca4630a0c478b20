"""Standard TFLite metadata, which MediaPipe and Android Studio read.

The numbers are field positions in TFLite's `metadata_schema.fbs`. No package that this one can be
installed beside has a writer for it.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import flatbuffers

from bert_blocks.runtime import bundle
from bert_blocks.version import __version__
from keras_bert_blocks.export.tflite.mediapipe import SENTENCEPIECE_FILE, VOCABULARY_FILE

NAME = b"TFLITE_METADATA"
TYPES_FILE = "entity_types.txt"
Table = dict[int, Any]

# MediaPipe finds the inputs by these names.
_INPUTS = {
    "token_ids": ("ids", "The id of each token, special ones included."),
    "padding_mask": ("mask", "1 at tokens and 0 at padding."),
    "segment_ids": ("segment_ids", "0, or 1 in the second text of a pair."),
    "decoder_token_ids": ("decoder_ids", "The decoder's start token, and the tokens so far."),
    "text": ("text", "UTF-8, padded with zeros."),
    "text_pair": ("text_pair", "The second text, in the same form."),
}
_FEATURES: Table = {0: 1, 1: {}}  # Content: FeatureProperties.
_DESCRIPTIONS, _VOCABULARY = 1, 5  # Values of AssociatedFileType.
# AssociatedFileType's TENSOR_AXIS_LABELS and TENSOR_VALUE_LABELS.
_LABELS = {bundle.LABELS_FILE: 2, TYPES_FILE: 3}
_TOKENIZERS = {VOCABULARY_FILE: 4, SENTENCEPIECE_FILE: 5}  # ProcessUnitOptions.


def describe(
    task: str, inputs: Iterable[str], outputs: Mapping[str, str | None], files: Iterable[str]
) -> bytes:
    """Returns the metadata's flatbuffer.

    `files` are the names in the archive, and each output maps to the one that has its labels.
    `inputs` and `outputs` are in the graph's order.
    """
    files = list(files)
    subgraph = {
        2: [
            {0: name, 1: meaning, 3: _FEATURES}
            for name, meaning in (
                _INPUTS.get(name, (name, "As the model takes it.")) for name in inputs
            )
        ],
        3: [
            {0: name, 3: _FEATURES} | ({6: [{0: file, 2: _LABELS[file]}]} if file else {})
            for name, file in outputs.items()
        ],
        5: [
            {0: kind, 1: {0: [{0: name, 2: _VOCABULARY}]}}
            for name, kind in _TOKENIZERS.items()
            if name in files
        ],
    }
    others = [bundle.SETTINGS_FILE] + [bundle.TOKENIZER_FILE] * (bundle.TOKENIZER_FILE in files)
    model = {
        0: task,
        1: f"Exported by keras_bert_blocks {__version__}.",
        3: [subgraph],
        6: [{0: name, 2: _DESCRIPTIONS} for name in others],
        7: "1.1.0",  # The first parser that knows tokenizers.
    }
    builder = flatbuffers.Builder(1024)
    builder.Finish(_pack(builder, model), b"M001")
    return bytes(builder.Output())


def _pack(builder: flatbuffers.Builder, value: str | list[Table] | Table) -> int:
    """Writes a string, a list or a table, and returns its offset. Integers are one-byte enums."""
    if isinstance(value, str):
        return builder.CreateString(value)
    if isinstance(value, list):
        offsets = [_pack(builder, item) for item in value]
        builder.StartVector(4, len(offsets), 4)
        for offset in reversed(offsets):
            builder.PrependUOffsetTRelative(offset)
        return builder.EndVector()
    nested = {slot: _pack(builder, x) for slot, x in value.items() if not isinstance(x, int)}
    builder.StartObject(max(value, default=-1) + 1)
    for slot, field in value.items():
        if slot in nested:
            builder.PrependUOffsetTRelativeSlot(slot, nested[slot], 0)
        else:
            builder.PrependUint8Slot(slot, field, 0)
    return builder.EndObject()
