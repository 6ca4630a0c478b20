"""Time and memory to classify 10,000 and 100,000 texts: `python benchmarks/many_texts.py DATA`.

Memory is the growth of the process's peak during the call, each size in a process of its own.
"""

import resource
import subprocess
import sys
import time
import warnings


def measure(data: str, count: int) -> None:
    from keras_bert_blocks import build_bert, read_examples

    warnings.simplefilter("ignore")
    sentences = read_examples(f"{data}/sst2/train.tsv").inputs
    texts = [f"{sentences[n % len(sentences)]} {n % 1000}" for n in range(count)]
    model = build_bert("bert-tiny", task="classification", labels=2)
    model.predict(sentences, verbose=0)
    before, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    model.predict(texts, verbose=0)
    seconds = time.perf_counter() - start
    megabytes = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024
    print(f"{count} texts: {seconds:.1f} s, {megabytes:.0f} MB")


if len(sys.argv) > 2:
    measure(sys.argv[1], int(sys.argv[2]))
else:
    for count in ("10000", "100000"):
        subprocess.run([sys.executable, __file__, sys.argv[1], count], check=True)
