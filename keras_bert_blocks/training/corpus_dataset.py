"""The `tf.data.Dataset` that `pretraining_dataset` returns. Importing this loads TensorFlow."""

import itertools
from collections.abc import Iterator

import tensorflow as tf

from bert_blocks.batches.pretraining import ExampleStream
from bert_blocks.batches.rows import Nest
from keras_bert_blocks.training.streams import CorpusDataset


class MaskedBatches(CorpusDataset, tf.data.Dataset):
    """Padded batches for any Keras model. With `by_output`, the targets are a dict by head."""

    def __init__(self, stream: ExampleStream, by_output: bool) -> None:
        epochs = itertools.count()

        def batches() -> Iterator[Nest]:
            examples = stream.examples(next(epochs))
            while chosen := list(itertools.islice(examples, stream.batch_size)):
                yield stream.batch(chosen, by_output)

        signature = tf.nest.map_structure(
            lambda array: tf.TensorSpec(array.shape, array.dtype), stream.batch([], by_output)
        )
        self.example_stream = stream
        dataset = tf.data.Dataset.from_generator(batches, output_signature=signature)
        self._batches = dataset.prefetch(2)
        super().__init__(tf.data.experimental.to_variant(self._batches))

    @property
    def element_spec(self) -> Nest:
        return self._batches.element_spec

    def _inputs(self) -> list[tf.data.Dataset]:
        return [self._batches]
