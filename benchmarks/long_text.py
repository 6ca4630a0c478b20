"""Time and memory for 5,000 and 50,000 words: `python benchmarks/long_text.py`.

Memory is the growth of the process's peak during the call, each size in a process of its own.
"""

import resource
import subprocess
import sys
import time
import warnings

SENTENCE = "the harbour was quiet and the boats lay still today. "  # Ten words.


def measure(task: str, words: int) -> None:
    from keras_bert_blocks import build_bert

    warnings.simplefilter("ignore")
    labels = ["O", "B-PER", "I-PER"] if task == "token_classification" else None
    model = build_bert("bert-tiny", task=task, labels=labels)
    run = model.tag if labels else lambda text: model.answer("What lay still?", text)
    run("warm up")
    before, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    run(SENTENCE * (words // 10))
    seconds = time.perf_counter() - start
    megabytes = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024
    print(f"{task}, {words} words: {seconds:.2f} s, {megabytes:.0f} MB")


if len(sys.argv) > 1:
    measure(sys.argv[1], int(sys.argv[2]))
else:
    for task in ("token_classification", "question_answering"):
        for words in ("5000", "50000"):
            subprocess.run([sys.executable, __file__, task, words], check=True)
