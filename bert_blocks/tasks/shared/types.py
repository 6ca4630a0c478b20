"""The forms that data takes on its way from a user to a task's rows."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal, TypeAlias

import numpy as np

#: Inputs or targets as a user gave them: a list, an array, a column, a dataset or a single one.
UserData: TypeAlias = Any
#: What `Task.as_inputs` returns: all texts, all pairs, all lists of words or all `Encoding`s.
Inputs = list[Any]
#: A target for each input, in the task's own form.
Targets = list[Any] | None
Weights = np.ndarray | None
ClassWeight = Mapping[Any, float] | None
#: For each type of slot, more of its values.
ValueLists = Mapping[str, Iterable[str]] | None
#: The canonical value for each spelling.
Synonyms = Mapping[str, str] | None
#: `"vary"` is for the variants of examples that `"fit"` has already checked and learnt from.
Purpose = Literal["fit", "vary", "evaluate", "predict"]
