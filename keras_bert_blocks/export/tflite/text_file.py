"""A file that takes text, and the checks that it reads and decodes as Python does."""

import dataclasses
import functools
import math
import unicodedata
from pathlib import Path
from typing import Any

from bert_blocks import checks
from bert_blocks.runtime import bundle
from bert_blocks.runtime.interpreter import Arrays, Runtime, further_inputs
from bert_blocks.runtime.network import Network
from bert_blocks.runtime.text_runtime import TextRuntime, network_outputs
from bert_blocks.tasks import Task
from bert_blocks.tasks.custom import CustomTask
from bert_blocks.text.encoding import Encoding
from bert_blocks.text.inputs import Text
from bert_blocks.text.spans import Span, character_spans, parts_of, utf8
from keras_bert_blocks.export.portable import Exportable
from keras_bert_blocks.export.tflite import metadata, samples
from keras_bert_blocks.export.tflite.graph import Graph
from keras_bert_blocks.export.tflite.text_in import TextInput
from keras_bert_blocks.export.tflite.verify import reference_for
from keras_bert_blocks.graph_tokenizer.characters import probes

_CHARACTERS_PER_CALL = 1024


def check_task(model: Exportable) -> None:
    """Refuses a task whose outputs a file that takes text cannot give."""
    task = model.text_task
    if not (task.per_text or task.span_rule or isinstance(task, CustomTask)):
        raise ValueError(
            f"The task {model.task!r} has outputs for each token, which are of no use without "
            'the tokens. Export it with `inputs="ids"`.'
        )


class TextFile:
    """Writes a file that takes text. Its attributes mean what those of `IdsFile` do."""

    def __init__(
        self, model: Exportable, settings: bundle.Settings, length: int | None, texts: list[Any]
    ) -> None:
        task, is_own = model.text_task, isinstance(model.text_task, CustomTask)
        check_task(model)
        self.model = model
        self.tokenizer = task.need_tokenizer().limited(settings.max_length, announce=False)
        # A user's own model may need inputs of exactly `length`. For ours it is only a limit.
        self.padded_length = length if is_own else None
        is_pair = task.needs_pairs or (
            any(isinstance(text, tuple) for text in texts) if texts else model.fit_record.on_pairs
        )
        if model.fit_record.on_pairs and not is_pair:
            checks.announce(
                "The model learnt from pairs, but `sample_texts` holds none, so the file takes "
                "single texts. For a file that takes pairs, pass pairs."
            )
        self._input = TextInput(self.tokenizer, is_pair, self.padded_length)
        self.settings = with_text_input(settings, self._input).with_decisions(task)
        self.names: bytes | None = bundle.names_as_json(task, self._input.max_bytes)

        self.sample = samples.choose(model, self.tokenizer, texts, settings.max_length)
        check = self._as_read(self.sample.check_texts)
        self._awkward = self._as_read(samples.awkward(self.tokenizer))
        self._misread = self._find_misread(check + self._awkward)
        self._awkward = [text for text in self._awkward if text not in self._misread]
        if not (check := [text for text in check if text not in self._misread]):
            raise ValueError(
                "The graph would tokenize every sample differently from Python, so nothing was "
                'written. Export with `inputs="ids"`.'
            )
        self.sample = self.sample._replace(check=self.tokenizer.encode(check), check_texts=check)

    def _as_read(self, texts: list[Text]) -> list[Text]:
        """Single texts or pairs, as the file takes them, cut to fit its buffers."""

        def fitted(text: str) -> str:
            return utf8(text)[: self._input.max_bytes - 1].decode(errors="ignore").rstrip("\0")

        read: list[Text] = [fitted(text) for text in texts if isinstance(text, str)]
        if self._input.is_pair:
            read = [(str(read[number - 1]), str(text)) for number, text in enumerate(read)]
            read += [(fitted(x[0]), fitted(x[1])) for x in texts if isinstance(x, tuple)]
        return [text for text, x in zip(read, self.tokenizer.encode(read), strict=True) if len(x)]

    def _find_misread(self, texts: list[Text]) -> list[Text]:
        """The characters and the texts to which the graph gives other ids than Python.

        Every assigned character is tried between two letters, a thousand in a call.
        """
        size = max(self._input.max_bytes, 8 * _CHARACTERS_PER_CALL)
        outputs = {"ids": self._input.tokens.ids}
        runtime = TextRuntime(self._input.alone(outputs, size))

        def differs(text: Text) -> bool:
            (parts,) = self.tokenizer.split([text])
            expected = [-1, *(x for part in parts for x in [*part.token_ids.tolist(), -1])]
            return runtime.read(text)["ids"].tolist() != expected

        def any_differs(characters: str) -> bool:
            text = " ".join(f"a{character}b" for character in characters)
            return differs((text, "") if self._input.is_pair else text)

        known, step = _assigned_characters(), _CHARACTERS_PER_CALL
        groups = filter(any_differs, (known[i : i + step] for i in range(0, len(known), step)))
        return [*filter(any_differs, "".join(groups)), *filter(differs, texts)]

    def write(self, graph: Graph, path: Path, is_exact: bool) -> Runtime:
        """Returns the written file, in a form that `verify.Reference` can run."""
        task = self.model.text_task
        self._input.surround(graph, task.span_rule, self.settings.threshold)
        pack(graph, task, self.settings, path)

        texts = self.sample.check_texts + self._awkward
        content, encodings = bundle.read(path)[0], self.tokenizer.encode(texts)
        runtime = _FromStrings(content, self.settings, texts, encodings)
        runtime.sequence_length = self.padded_length
        if is_exact:
            encodings = self.tokenizer.encode(self._awkward)
            reference_for(self.model, encodings, self.padded_length).require_match(runtime, True)
        if task.span_rule:
            self._check_spans(runtime, texts)
        return runtime

    def _check_spans(self, runtime: TextRuntime, texts: list[Text]) -> None:
        """Compares the file's spans with those that Python decodes from the file's own logits.

        With the Keras model's logits, rounding could decide a near tie the other way.
        """
        # One call to the file slides no windows, so Python must not either.
        options = self.settings.options | {"long_text": self.tokenizer.keep}
        settings = dataclasses.replace(self.settings, options=options)
        network = Network(type(self.model.text_task), runtime, settings, self.tokenizer)
        span_task: Any = network.text_task.parts[-1]
        for text, expected in zip(texts, span_task.find_spans(texts), strict=True):
            found = character_spans(parts_of(text)[-1], runtime.read(text))
            if _are_same(found, expected):
                continue
            if text in self._awkward:
                raise ValueError(
                    f"In {text!r:.80}, the graph finds {found!r:.200} and Python {expected!r:.200}"
                    ', so nothing was written. Export with `inputs="ids"`.'
                )
            # On a rare text the tokenizers library's offsets are wrong, so a sample only warns.
            self._misread.append(text)

    def findings(self) -> dict[str, Any]:
        notes = []
        if self._input.is_pair:
            notes.append("The file takes `text` and `text_pair`.")
        elif "pairs" in self.model.text_task.text_signatures:
            notes.append("The file takes single texts. For pairs, pass some as `sample_texts`.")
        if self.model.options["long_text"] == "windows":
            notes.append(
                f"One call reads the first {self.settings.max_length} tokens of a text, and sets "
                "`truncated` if there are more. `load_tflite` reads all of it, in windows."
            )
        return {
            "mediapipe": None,
            "notes": tuple(notes),
            "max_bytes": self._input.max_bytes,
            "misread": tuple(self._misread),
        }


def with_text_input(settings: bundle.Settings, text: TextInput) -> bundle.Settings:
    """Adds what `load_tflite` needs to feed a file that takes text."""
    template = text.tokenizer.template._asdict()
    return dataclasses.replace(settings, max_bytes=text.max_bytes, template=template)


def pack(graph: Graph, task: Task, settings: bundle.Settings, path: Path) -> None:
    """Writes a graph that takes text, with its metadata and the names of its labels."""
    lists = {task.parts[0].export_output: (bundle.LABELS_FILE, task.column_labels)}
    lists["spans"] = metadata.TYPES_FILE, task.span_rule and task.span_rule.types
    files = {file: bundle.as_lines(names) for file, names in lists.values() if names}
    outputs = dict.fromkeys(graph.names(graph.main.outputs))
    outputs |= {name: file for name, (file, _) in lists.items() if file in files}
    graph.metadata[metadata.NAME] = metadata.describe(
        settings.task, graph.names(graph.main.inputs), outputs, files
    )
    bundle.write(path, graph.serialize(), files, settings.with_decisions(task), None)


class _FromStrings(TextRuntime):
    """Asked to run some tokens, it gives the graph the text that Python made them from."""

    def __init__(
        self,
        content: bytes,
        settings: bundle.Settings,
        texts: list[Text],
        encodings: list[Encoding],
    ) -> None:
        super().__init__(content)
        self._settings = settings
        self._texts = dict(zip(map(_key, encodings), texts, strict=True))

    def run(self, encodings: list[Encoding], targets: list[Encoding] | None = None) -> Arrays:
        (encoding,) = encodings
        return network_outputs(
            self.read(self._texts[_key(encoding)], further_inputs(encodings)), self._settings
        )


def _key(encoding: Encoding) -> bytes:
    """The ids without their padding, in a form that can key a dict."""
    mask = encoding.padding_mask
    return (encoding.token_ids if mask is None else encoding.token_ids[mask > 0]).tobytes()


@functools.cache
def _assigned_characters() -> str:
    return "".join(x for x in probes() if unicodedata.category(x) not in ("Cn", "Co"))


def _are_same(found: list[Span], expected: list[Span]) -> bool:
    return len(found) == len(expected) and all(
        ours[:3] == theirs[:3] and math.isclose(ours[3], theirs[3], abs_tol=1e-3)
        for ours, theirs in zip(found, expected, strict=True)
    )
