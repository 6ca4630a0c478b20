"""A vocabulary file, presented as the checkpoint folder that the tokenizer's reader expects."""

from pathlib import Path

from bert_blocks.storage.hub import Repository

#: The usual name of each kind of vocabulary file, by its suffix.
_USUAL_NAMES = {".txt": "vocab.txt", ".model": "spiece.model", ".json": "tokenizer.json"}
_OTHER_NAMES = ("vocab.json", "sentencepiece.bpe.model", "spm.model")


class VocabularyFile(Repository):
    """Under a usual name, the file gets the settings in its folder. Under any other, none."""

    def __init__(self, path: Path) -> None:
        super().__init__(path.parent)
        self.name, self._path = str(path), path
        self._as_name = path.name if path.name in _OTHER_NAMES else _USUAL_NAMES.get(path.suffix)
        if self._as_name is None:
            raise ValueError(
                f"{path} is no vocabulary file that is known: a WordPiece .txt, a SentencePiece "
                ".model, a tokenizer.json, or a vocab.json beside its merges.txt."
            )

    def has(self, name: str) -> bool:
        if name in (*_USUAL_NAMES.values(), *_OTHER_NAMES):
            return name == self._as_name
        return self._path.name == self._as_name and super().has(name)

    def find(self, name: str) -> Path | None:
        return self._path if name == self._as_name else super().find(name)


def vocabulary_in(folder: Path) -> Path | None:
    """A folder's only vocabulary, if it has an unusual name, as Google's 30k-clean.model does."""
    if any((folder / name).exists() for name in (*_USUAL_NAMES.values(), *_OTHER_NAMES)):
        return None
    found = [*folder.glob("*.model"), *folder.glob("vocab*.txt")]
    return found[0] if len(found) == 1 else None
