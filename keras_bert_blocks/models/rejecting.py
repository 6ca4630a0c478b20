"""What the models that give each text one class share: a threshold, and `none_label`."""

import dataclasses
from typing import Any

import numpy as np
from keras import ops

from bert_blocks import checks
from bert_blocks.batches.rows import Nest
from bert_blocks.batches.token_rows import TokenRows
from bert_blocks.tasks.classification import ClassifiesTexts
from bert_blocks.tasks.shared import familiarity
from bert_blocks.tasks.shared.rejection import USUAL_THRESHOLD
from bert_blocks.tasks.shared.task import softmax
from bert_blocks.tasks.shared.types import ClassWeight, Purpose
from keras_bert_blocks.layers.common import Tensor
from keras_bert_blocks.models.task_model import from_task
from keras_bert_blocks.models.text_source import TextSource
from keras_bert_blocks.models.whole_text import WholeTextModel
from keras_bert_blocks.training.data_source import Columns, Scorer
from keras_bert_blocks.training.fit_arguments import Callbacks, Verbosity


class RejectingModel(WholeTextModel):
    """A none label is trained as the head's last class, but is never an answer.

    Texts are turned away by their familiarity. Only `epochs="auto"` learns that, so until then the
    probability of all the other classes stands in for it. A graph gives that as its `familiarity`
    output, but results do not, since it is not a share of texts.
    """

    explain = from_task(ClassifiesTexts.explain)
    texts_to_label = from_task(ClassifiesTexts.texts_to_label)

    @property
    def threshold(self) -> float:
        """The least familiarity of a text that is `accepted`. It may be set, and is then saved."""
        record = self.fit_record
        if self.rejects_by_class:
            return 0.5 if record.probability_threshold is None else record.probability_threshold
        return USUAL_THRESHOLD if record.threshold is None else record.threshold

    @threshold.setter
    def threshold(self, value: float) -> None:
        checks.check_weight("threshold", value)
        if value > 1:
            raise ValueError(f"`threshold` is a familiarity, from 0 to 1. Received: {value}")
        record = self.current_record()
        if self.rejects_by_class:
            record.probability_threshold = float(value)
        else:
            record.threshold, record.threshold_examples = float(value), 0

    @property
    def rejects_by_class(self) -> bool:
        return self.fit_record.familiarity is None and self.text_task.none_label is not None

    def class_logits(self, outputs: Nest) -> Tensor:
        """The part of the model's outputs that has a logit for each class."""
        return outputs

    def infer_familiar(
        self, rows: TokenRows, batch_size: int | None
    ) -> list[tuple[Nest, float | None]]:
        self.current_record()  # It drops a familiarity that the weights have outdated.
        if not len(rows) or not self.rejects_by_class:
            return super().infer_familiar(rows, batch_size)
        tuner = self.head_tuner()
        return [
            (result, float(1 - np.mean(softmax(tuner.logits(windows))[:, -1])))
            for result, windows in self.infer_summaries(rows, batch_size)
        ]

    def _named_outputs(self, outputs: Nest) -> dict[str, Tensor]:
        logits = self.class_logits(outputs)
        if self.text_task.none_label is None:
            return {"scores": ops.softmax(logits)}
        named = {"scores": ops.softmax(logits[:, :-1])}
        if self.rejects_by_class:
            named[familiarity.OUTPUT] = ops.sum(ops.softmax(logits)[:, :-1], axis=1)
        return named

    def evaluate(
        self,
        x: Nest = None,
        y: Nest = None,
        batch_size: int | None = None,
        verbose: Verbosity = "auto",
        sample_weight: Nest = None,
        steps: int | None = None,
        callbacks: Callbacks = None,
        return_dict: bool = False,
    ) -> Nest:
        """As `keras.Model.evaluate`. With a `none_label`, rejection is scored as in `report`."""
        if self.text_task.none_label is None:
            arguments = batch_size, verbose, sample_weight, steps, callbacks, return_dict
            return super().evaluate(x, y, *arguments)
        source, data = _RejectionSource(self), Columns(x, y, sample_weight)
        logs = self.trainer.evaluate(source, data, batch_size, steps, callbacks, verbose)
        logs |= source.figures  # The compiled accuracy knows nothing of the threshold.
        return logs if return_dict else self._listed(logs)


@dataclasses.dataclass(frozen=True)
class _RejectionSource(TextSource):
    """Pairs each target with its text's familiarity, which a step of `evaluate` does not give."""

    figures: dict[str, Any] = dataclasses.field(default_factory=dict)

    def rows(
        self, data: Columns, purpose: Purpose, class_weight: ClassWeight, streamed: bool
    ) -> TokenRows:
        rows = super().rows(data, purpose, class_weight, streamed)
        if len(rows):
            found = self.model.infer_familiar(self.task.prediction_rows(data.x.tolist()), None)
            rows.truth = [(y, share) for y, (_, share) in zip(rows.truth, found, strict=True)]
        return rows

    def scorer(self) -> Scorer:
        def score(results: list[Nest], pairs: list[Nest]) -> dict[str, Any]:
            truth, shares = map(list, zip(*pairs, strict=True))
            judged = self.task.judge(results, shares, truth)
            self.figures.update(self.task.score(judged.results, truth) | judged.figures)
            return self.figures

        return score
