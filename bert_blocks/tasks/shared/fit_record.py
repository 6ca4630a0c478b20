"""What a model remembers of its training, beside its weights."""

import dataclasses
import hashlib
import json
from collections.abc import Iterable
from typing import Self

import numpy as np

from bert_blocks.tasks.shared.familiarity import Familiarity
from bert_blocks.text.encoding import Encoding

#: The record's name in a checkpoint folder.
FILE = "fit_record.safetensors"
#: Formats 2 and 3 kept only these two facts: the first as a file, the second as a file or a key.
OLD_FILE, OLD_PAIRS_MARK = "familiarity.safetensors", "fitted_on_pairs"


@dataclasses.dataclass
class FitRecord:
    """The facts that a model saves and copies with its weights. No training checkpoint has them."""

    #: Whether the network last learnt from pairs, so that a file that takes text takes them too.
    on_pairs: bool = False
    #: Whether its token table started at random, and so has everything to learn.
    from_scratch: bool = False
    #: The arguments of `export_tflite` that `shrink` made the model for.
    export_defaults: dict[str, str] = dataclasses.field(default_factory=dict)
    #: A checksum of each input that it was trained on, which can no longer test it.
    trained: set[int] = dataclasses.field(default_factory=set)
    #: Those of the inputs that were held out, so that a later fit can hold out the same ones.
    held_out: set[int] = dataclasses.field(default_factory=set)
    #: Whether it has also been trained on inputs that are not in `trained`.
    has_unknown_history: bool = False
    #: What calibration learnt. Its temperature is not here, since that goes into the weights.
    familiarity: Familiarity | None = None
    #: A sample of the weights that `familiarity` was learnt for, to tell when they have changed.
    stamp: np.ndarray | None = None
    #: Whether `stamp` is as formats 2 and 3 took it, from two of the weights alone.
    has_old_stamp: bool = False
    #: The least familiarity that is accepted, if examples or the user have chosen it. It is a share
    #: of the texts in scope, so it also suits a student, whose distances differ.
    threshold: float | None = None
    #: How many examples to turn away `threshold` was learnt from. It is 0 if the user set it.
    threshold_examples: int = 0
    #: The user's threshold for a model with a none label and no `familiarity`, which is compared
    #: with the probability of the other labels. Neither threshold means anything as the other.
    probability_threshold: float | None = None
    #: By the name of a head, the labels that it has been given since it was last trained.
    untaught: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    #: For each intent that it has been taught, the types of slot that came with it.
    intent_slots: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    #: For each type of slot, the listed values that an automatic fit swaps into its examples.
    values: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    #: The canonical value for each `synonym_key`.
    synonyms: dict[str, str] = dataclasses.field(default_factory=dict)

    @property
    def has_users_threshold(self) -> bool:
        return self.threshold is not None and not self.threshold_examples

    def forget_rejection(self) -> None:
        """Drops all that decides which texts are turned away."""
        self.familiarity = self.stamp = self.threshold = self.probability_threshold = None
        self.threshold_examples = 0

    def rename(self, intents: dict[str, str], types: dict[str, str]) -> None:
        """Takes the new name of each intent and of each type of slot."""
        self.intent_slots = {
            intents[intent]: sorted({types[kind] for kind in kinds if kind in types})
            for intent, kinds in self.intent_slots.items()
            if intent in intents
        }
        self.values = {types[kind]: each for kind, each in self.values.items() if kind in types}

    def note_trained(self, inputs: Iterable[object]) -> None:
        self.trained.update(map(_checksum, inputs))

    def note_held_out(self, inputs: Iterable[object]) -> None:
        self.held_out.update(map(_checksum, inputs))

    def has_trained_on(self, inputs: Iterable[object]) -> np.ndarray:
        return np.array([_checksum(item) in self.trained for item in inputs], bool)

    def has_held_out(self, inputs: Iterable[object]) -> np.ndarray:
        return np.array([_checksum(item) in self.held_out for item in inputs], bool)

    def forget_texts(self) -> None:
        """Drops the checksums, with which a stranger could confirm a guess at a training text."""
        self.has_unknown_history |= bool(self.trained)
        self.trained, self.held_out = set(), set()

    def copy(self) -> Self:
        return dataclasses.replace(
            self,
            export_defaults=dict(self.export_defaults),
            trained=set(self.trained),
            held_out=set(self.held_out),
            intent_slots=dict(self.intent_slots),
            untaught=dict(self.untaught),
            values=dict(self.values),
            synonyms=dict(self.synonyms),
        )

    def for_changed_network(self) -> Self:
        """What still holds for a model that starts from these weights but computes otherwise."""
        return dataclasses.replace(self.copy(), export_defaults={}, familiarity=None, stamp=None)

    def for_publishing(self) -> Self:
        record = self.copy()
        record.forget_texts()
        record.values = {}  # Only training needs them, and they may be the names of customers.
        return record

    def to_bytes(self) -> bytes:
        import safetensors.numpy  # TFLite files run without it.

        facts = {
            "on_pairs": self.on_pairs,
            "from_scratch": self.from_scratch,
            "has_unknown_history": self.has_unknown_history,
            "export_defaults": self.export_defaults,
            "has_old_stamp": self.has_old_stamp,
            "threshold": self.threshold,
            "threshold_examples": self.threshold_examples,
            "probability_threshold": self.probability_threshold,
            "intent_slots": self.intent_slots,
            "untaught": self.untaught,
            "values": self.values,
            "synonyms": self.synonyms,
        }
        arrays = {
            "facts": np.frombuffer(json.dumps(facts).encode(), "uint8"),
            "trained": np.array(sorted(self.trained), "uint32"),
            "held_out": np.array(sorted(self.held_out), "uint32"),
            "stamp": self.stamp,
            **(vars(self.familiarity) if self.familiarity else {}),
        }
        return safetensors.numpy.save(
            {name: np.ascontiguousarray(x) for name, x in arrays.items() if x is not None}
        )

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        """Also reads `OLD_FILE`, which has only the familiarity's arrays and a stamp."""
        import safetensors.numpy

        try:
            arrays = safetensors.numpy.load(content)
            facts = {"has_old_stamp": True, "has_unknown_history": True}
            if "facts" in arrays:
                facts = json.loads(arrays.pop("facts").tobytes())
            trained, held_out = (set(map(int, arrays.pop(n, ()))) for n in ("trained", "held_out"))
            stamp = arrays.pop("stamp", None)
            record = cls(trained=trained, held_out=held_out, stamp=stamp)
            record.familiarity = Familiarity(**arrays) if arrays else None
            return dataclasses.replace(record, **facts)  # type: ignore[arg-type]
        except (safetensors.SafetensorError, TypeError, ValueError) as error:
            raise ValueError(
                f"The model's record of its familiarity is damaged ({error}). Copy the model again."
            ) from error


def _checksum(item: object) -> int:
    return int.from_bytes(hashlib.blake2b(_as_bytes(item), digest_size=4).digest())


def _as_bytes(item: object) -> bytes:
    """An input is a row of tokens, a text, or a pair or list of texts."""
    if isinstance(item, Encoding):
        return item.token_ids.astype("int32").tobytes()
    if isinstance(item, list | tuple):
        return b"\0".join(map(_as_bytes, item))
    return str(item).encode(errors="surrogatepass")
