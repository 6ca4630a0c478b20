"""Writes the files that a job's libraries load: `python prepare.py JOB DATA FOLDER`."""

import sys
from pathlib import Path

import torch
import transformers
from jobs import JOBS, read_texts


def write_checkpoint(job, folder):
    """Saved again so that a new head, too, is the same for every library."""
    kinds = {"pretrain": "AutoModelForMaskedLM", "generate": "AutoModelForCausalLM"}
    torch.manual_seed(0)
    kind = getattr(transformers, kinds.get(job.work, "AutoModelForSequenceClassification"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(job.checkpoint, model_max_length=512)
    tokenizer.save_pretrained(folder)
    if "uncased" in job.checkpoint:  # KerasHub reads only this.
        vocabulary = tokenizer.get_vocab()
        (folder / "vocab.txt").write_text("\n".join(sorted(vocabulary, key=vocabulary.get)) + "\n")
    kind.from_pretrained(job.checkpoint).save_pretrained(folder)


def write_onnx(folder):
    from onnxruntime.transformers import optimizer

    kind = transformers.AutoModelForSequenceClassification
    model = kind.from_pretrained(folder, attn_implementation="eager").eval()
    ids, names = torch.tensor([[2, 7, 3], [2, 3, 0]]), ["input_ids", "attention_mask"]
    torch.onnx.export(
        model,
        (ids, (ids > 0).long()),
        folder / "plain.onnx",
        input_names=names,
        dynamic_axes={name: {0: "batch", 1: "length"} for name in names},
        dynamo=False,
    )
    fused = optimizer.optimize_model(str(folder / "plain.onnx"), "bert", 12, 768)
    print("ONNX fusions:", {op: n for op, n in fused.get_fused_operator_statistics().items() if n})
    fused.save_model_to_file(str(folder / "float.onnx"))


def write_int8(folder, data):
    import onnx
    from onnxruntime import quantization

    from keras_bert_blocks import build_bert, export_tflite

    options = {"DefaultTensorType": onnx.TensorProto.FLOAT}
    quantization.quantize_dynamic(
        folder / "float.onnx", folder / "int8.onnx", extra_options=options
    )
    texts, _ = read_texts(JOBS["fit-distilbert"], data)
    model = build_bert(folder, task="auto")
    export_tflite(model, folder / "int8.tflite", quantization="int8", sample_texts=texts[:64])


if __name__ == "__main__":
    job, data, folder = JOBS[sys.argv[1]], Path(sys.argv[2]), Path(sys.argv[3])
    if not (folder / "model.safetensors").exists():
        write_checkpoint(job, folder)
    if "onnx_runtime" in job.peers and not (folder / "float.onnx").exists():
        write_onnx(folder)
    if job.work == "int8" and not (folder / "int8.tflite").exists():
        write_int8(folder, data)
