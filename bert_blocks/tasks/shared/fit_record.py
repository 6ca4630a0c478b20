"""What a model remembers of its training, beside its weights."""

import dataclasses


@dataclasses.dataclass
class FitRecord:
    #: Whether the network last learnt from pairs, so that a file that takes text takes them too.
    on_pairs: bool = False
    #: The arguments of `export_tflite` that `shrink` made the model for.
    export_defaults: dict[str, str] = dataclasses.field(default_factory=dict)
