# OLDNAME
from bert_blocks.batches.pretraining_rows import *  # noqa: F403
