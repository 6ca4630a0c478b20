"""Fine-tunes a classifier on one device, several GPUs or several machines, without changes.

    python examples/distributed.py [TRAIN_FILE [TEST_FILE]]
    python examples/launch_workers.py examples/distributed.py [TRAIN_FILE [TEST_FILE]]

If it is stopped, running it again resumes from its last checkpoint.
"""

import argparse
from pathlib import Path

import keras

from keras_bert_blocks import build_bert, get_strategy, read_examples

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("train", nargs="?", default=Path(__file__).with_name("reviews.csv"))
parser.add_argument("test", nargs="?", help="default: the training file")
parser.add_argument("--output", type=Path, default=Path("saved_models/distributed"))
arguments = parser.parse_args()

strategy = get_strategy()  # First, because a cluster cannot form once TensorFlow is at work.
keras.utils.set_random_seed(0)
train = read_examples(arguments.train)
with strategy.scope():
    model = build_bert("bert-tiny", task="classification", labels=train.labels)

checkpoints = arguments.output / "checkpoints"
model.fit(train, epochs=3, checkpoint_dir=checkpoints, checkpoint_every=100, verbose=2)
model.save(arguments.output / "model.keras")
_, accuracy = model.evaluate(read_examples(arguments.test or arguments.train), verbose=0)
print(f"Accuracy on {strategy.num_replicas_in_sync} replicas: {accuracy:.4f}")
