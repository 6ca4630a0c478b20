# OLDNAME
from bert_blocks.batches.token_rows import *  # noqa: F403
