"""A file that takes token ids, with its tokenizer packed beside the graph."""

from pathlib import Path
from typing import Any

from bert_blocks.runtime import bundle
from bert_blocks.runtime.interpreter import Runtime
from bert_blocks.tasks.shared import familiarity
from keras_bert_blocks.export.portable import Exportable
from keras_bert_blocks.export.tflite import mediapipe, metadata, samples
from keras_bert_blocks.export.tflite.graph import Graph


class IdsFile:
    """Writes a file that takes token ids. `TextFile` has the same attributes and methods.

    Attributes:
        padded_length: The one length that the network takes, or `None`.
        sample: What to calibrate on and to check on.
        names: The content of the `.labels.json` file that goes beside it, or `None`.
    """

    def __init__(
        self, model: Exportable, settings: bundle.Settings, length: int | None, texts: list[Any]
    ) -> None:
        settings = settings.with_decisions(model.text_task)
        self.model, self.settings, self.padded_length = model, settings, length
        self.tokenizer = model.tokenizer and model.tokenizer.limited(
            settings.max_length, announce=False
        )
        self.sample = samples.choose(model, self.tokenizer, texts, settings.max_length)
        self.names: bytes | None = None
        self._has_pairs = any(isinstance(text, tuple) for text in texts)
        self._files = bundle.text_files(settings, self.tokenizer)
        self._files |= mediapipe.tokenizer_files(self.tokenizer)

    def write(self, graph: Graph, path: Path, is_exact: bool) -> Runtime:
        """Returns the written file, ready to run."""
        labels = bundle.LABELS_FILE if bundle.LABELS_FILE in self._files else None
        names = graph.names(graph.main.outputs)
        outputs = {name: None if name == familiarity.OUTPUT else labels for name in names}
        graph.metadata[metadata.NAME] = metadata.describe(
            self.model.task, graph.names(graph.main.inputs), outputs, self._files
        )
        bundle.write(path, graph.serialize(), self._files, self.settings, self.tokenizer)
        return Runtime(bundle.read(path)[0])

    def findings(self) -> dict[str, Any]:
        """The fields of the `TFLiteReport` that depend on the kind of file."""
        long_text, length = self.model.options["long_text"], self.padded_length
        cuts_alike = long_text != "windows" and (
            length is None or (length == self.settings.max_length and long_text == "head")
        )
        runner, notes = mediapipe.advice(
            self.model.text_task, self.tokenizer, self._files, self._has_pairs, cuts_alike
        )
        return {"mediapipe": runner, "notes": tuple(notes)}
