"""Reads Google's own checkpoints of BERT and ALBERT, from TensorFlow 1."""

import re
from pathlib import Path

from bert_blocks.storage.damage import parse_json
from bert_blocks.storage.hub import Repository
from keras_bert_blocks.checkpoints import google_files
from keras_bert_blocks.checkpoints.families import google
from keras_bert_blocks.checkpoints.families.family import Family, Settings
from keras_bert_blocks.checkpoints.reader import Checkpoint
from keras_bert_blocks.checkpoints.source import announce_unused
from keras_bert_blocks.checkpoints.tensors import Tensors

#: The heads of ALBERT's own code for SQuAD 2, which no task here has.
_UNUSED_HEADS = ("start_logits/", "end_logits/", "answer_class/")


class GoogleCheckpoint(Checkpoint):
    """Its config has the keys of transformers' config.json. The variables tell the rest."""

    def __init__(self, prefix: Path) -> None:
        self._prefix = prefix
        self._variables = google_files.open_variables(prefix)
        super().__init__(Repository(prefix.parent))
        self.name = str(prefix)
        self._refuse_unknown_variables()

    def _read_settings(self) -> Settings:
        path, variables = google_files.find_config(self._prefix), self._variables
        settings = parse_json(path.read_bytes(), path)
        self.config_file = path.name
        is_albert = any(name.startswith("bert/encoder/transformer/") for name in variables)
        settings["model_type"] = "albert" if is_albert else "bert"
        if settings.get("hidden_act", "gelu") == "gelu":  # In Google's code that is the tanh form.
            settings["hidden_act"] = "gelu_new"
        if is_albert and settings.get("embedding_size") == settings.get("hidden_size"):
            settings["embedding_size"] = None  # Google's code then makes no projection.
        settings["architectures"] = []
        for head in ("ForMaskedLM", "ForQuestionAnswering", "ForSequenceClassification"):
            table = google.BERT.heads[head]
            if bias := variables.get(table.get("head/bias") or table["head/output_dense/bias"]):
                settings["architectures"] = [head]
                settings["num_labels"] = bias.size
        return settings

    def _table(self, settings: Settings) -> Family:
        return google.TABLES[settings["model_type"]]

    def _open_tensors(self) -> Tensors:
        return {name.removeprefix(self._family.prefix): x for name, x in self._variables.items()}

    def _refuse_unknown_variables(self) -> None:
        """Code that has added a variable may compute something else with the known ones too."""
        family = self._family
        names = [family.prefix + name for name in family.encoder.values()]
        names += [name for table in family.heads.values() for name in table.values()]
        known = re.compile(f"({'|'.join(names)})(/(kernel|bias|gamma|beta))?".replace("{}", r"\d+"))
        used = (name for name in self._variables if not name.startswith(_UNUSED_HEADS))
        if unknown := [name for name in used if not known.fullmatch(name)]:
            way_out = " If its encoder is Google's, save a copy with only the variables in `bert/`."
            more = f" and {len(unknown) - 1} more" if len(unknown) > 1 else ""
            raise ValueError(
                f"{self.name} has the variable `{unknown[0]}`{more}, which Google's "
                f"{self.config.family.upper()} does not have, so other code has written it."
                f"{'' if any(x.startswith(family.prefix) for x in unknown) else way_out}"
            )

    def check_leftovers(self, reshaped: bool) -> None:
        unread = (name for name in self._tensors if name not in self._read)
        inside = [f"bert/{name}" for name in unread if name.startswith(("embeddings/", "encoder/"))]
        if inside and not reshaped:
            raise self._unaccounted(inside)
        announce_unused(
            self.name, inside + [x for x in self._tensors if x.startswith(_UNUSED_HEADS)]
        )
