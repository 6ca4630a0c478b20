"""Runs a classifier or tagger that takes text, with only ai-edge-litert installed.

bert-blocks export reviews.keras reviews.tflite --inputs text
python examples/run_tflite.py reviews.tflite "A wonderful film." "Dull."
"""

import json
import sys
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter

path, texts = Path(sys.argv[1]), sys.argv[2:]
names = json.loads(path.with_suffix(".labels.json").read_bytes())
run = Interpreter(model_path=str(path)).get_signature_runner()

for text in texts:
    data, room = text.encode(), names["max_bytes"]
    data = data[-room:] if names.get("long_text") == "tail" else data[:room]
    outputs = run(text=np.frombuffer(data.ljust(room, b"\0"), "uint8"))
    if "scores" in outputs:
        scores = outputs["scores"][0]
        print(f"{names['labels'][scores.argmax()]}\t{scores.max():.4f}\t{text}")
    if "spans" in outputs:
        for (start, end, kind), score in zip(outputs["spans"], outputs["span_scores"], strict=True):
            if start >= 0:
                entity = data[start:end].decode()
                print(f"{names['entity_types'][kind]}\t{score:.4f}\t{entity}")
