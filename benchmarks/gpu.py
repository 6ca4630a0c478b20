"""Tokens a second in bfloat16 on one GPU, here and in transformers with fused attention.

    KERAS_BACKEND=jax python benchmarks/gpu.py [PRESET ...] [--batch-size N] [--steps N]

It needs the package, torch and transformers, and downloads nothing: the weights are random, and so
are the token ids, in rows as unequal as sentences are. Each library has a process of its own, so
that it has the device to itself. transformers gets batches that are padded to their longest row,
shuffled for training and sorted for prediction, with autocast and fused AdamW.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
import warnings

import numpy as np

from bert_blocks.config.bert_config import BertConfig

PASSES = 3


def make_rows(count, typical_length):
    random = np.random.default_rng(0)
    lengths = np.clip(random.lognormal(np.log(typical_length), 0.5, count).astype(int), 4, 512)
    mask = (np.arange(lengths.max()) < lengths[:, None]).astype("int32")
    return random.integers(5, 30000, mask.shape) * mask, mask, random.integers(0, 2, count)


def our_jobs(preset, ids, mask, labels, arguments):
    import keras

    from keras_bert_blocks import build_bert

    model = build_bert(
        preset, task="classification", labels=2, pretrained=False, dtype=arguments.dtype
    )
    if keras.backend.backend() == "tensorflow":
        model.compile(jit_compile=arguments.xla)
    x, size = {"token_ids": ids, "padding_mask": mask}, arguments.batch_size
    return {
        "fit": lambda: model.fit(x, labels, size, verbose=0),
        "predict": lambda: model.predict(x, size, verbose=0),
    }


def their_jobs(preset, ids, mask, labels, arguments):
    import torch
    import transformers

    ours = BertConfig.from_preset(preset)
    config = transformers.AutoConfig.for_model(
        ours.family,
        vocab_size=ours.vocabulary_size,
        hidden_size=ours.hidden_dim,
        num_hidden_layers=ours.num_layers,
        num_attention_heads=ours.num_heads,
        intermediate_size=ours.intermediate_dim,
    )
    device = "cuda" if torch.cuda.is_available() else "cpu"
    kind = transformers.AutoModelForSequenceClassification
    model = kind.from_config(config, attn_implementation="sdpa").to(device)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-5, fused=True)
    lengths = mask.sum(axis=1)

    def outputs(order):
        for rows in np.split(order, arguments.steps):
            width = lengths[rows].max()
            arrays = ids[rows, :width], mask[rows, :width], labels[rows]
            tokens, real, y = (torch.from_numpy(x).long().to(device) for x in arrays)
            with torch.autocast(device, torch.bfloat16, arguments.dtype != "float32"):
                found = model(tokens, real, labels=y if model.training else None)
            yield found

    def fit():
        model.train()
        for found in outputs(np.random.default_rng().permutation(len(ids))):
            found.loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        found.loss.item()  # Waits for the device.

    @torch.inference_mode()
    def predict():
        model.eval()
        torch.cat([found.logits for found in outputs(np.argsort(-lengths))]).cpu()

    return {"fit": fit, "predict": predict}


def measure(arguments):
    """Prints each job's tokens a second: the median of the passes after a first, which compiles."""
    rows = make_rows(arguments.steps * arguments.batch_size, arguments.length)
    make_jobs = our_jobs if arguments.only == "here" else their_jobs
    speeds = {}
    for name, job in make_jobs(arguments.presets[0], *rows, arguments).items():
        seconds = []
        for _ in range(1 + PASSES):
            start = time.perf_counter()
            job()
            seconds.append(time.perf_counter() - start)
        speeds[name] = int(rows[1].sum()) / statistics.median(seconds[1:])
    print(json.dumps(speeds))


def compare(arguments):
    for preset in arguments.presets:
        options = [word for word in sys.argv[1:] if word not in arguments.presets]
        command = [sys.executable, __file__, preset, *options, "--only"]
        here, theirs = (
            json.loads(subprocess.check_output([*command, library]).splitlines()[-1])
            for library in ("here", "transformers")
        )
        for job in here:
            speeds = f"{here[job]:,.0f} tokens a second here, {theirs[job]:,.0f} in transformers"
            print(f"{preset}, {job}: {speeds}, {here[job] / theirs[job]:.2f} times", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("presets", nargs="*", default=["albert-base", "bert-base"])
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--length", type=int, default=48, help="of a typical row")
    parser.add_argument("--dtype", default="mixed_bfloat16")
    parser.add_argument("--xla", action="store_true", help="on TensorFlow, use jit_compile")
    parser.add_argument("--only", choices=["here", "transformers"], help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    measure(arguments) if arguments.only else compare(arguments)
