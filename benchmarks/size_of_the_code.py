"""Counts the source's lines, and the files that one `fit` crosses: `python size_of_the_code.py`."""

import collections
import sys
import warnings
from pathlib import Path

import keras_bert_blocks

ROOT = Path(keras_bert_blocks.__file__).parents[1]
SOURCE = {str(path) for path in ROOT.glob("*bert_blocks/**/*.py")}


def functions_called(job):
    """The names of this package's functions that `job` runs, by file."""
    called = collections.defaultdict(set)

    def record(frame, event, argument):
        if event == "call" and frame.f_code.co_filename in SOURCE:
            called[frame.f_code.co_filename].add(frame.f_code.co_qualname)

    sys.setprofile(record)
    job()
    sys.setprofile(None)
    return called


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    lines = sum(len(Path(path).read_text().splitlines()) for path in SOURCE)
    print(f"{lines:,} lines in {len(SOURCE)} files")
    model = keras_bert_blocks.build_bert("bert-tiny", task="classification", labels=["no", "yes"])
    for name in ("The first fit, which traces the layers,", "A later fit"):
        called = functions_called(lambda: model.fit(["Dull.", "Good."], ["no", "yes"], verbose=0))
        print(f"{name} crosses {len(called)} files:")
        for path, names in sorted(called.items()):
            print(f"  {Path(path).relative_to(ROOT)}: {len(names)}")
