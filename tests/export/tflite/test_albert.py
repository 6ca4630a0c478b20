import numpy as np
import pytest

from keras_bert_blocks import build_bert, export_tflite, load_tflite, read_examples


@pytest.mark.slow
def test_int8_albert_is_small_and_keeps_its_token_vectors(data_dir, tmp_path):
    model = build_bert("albert-base")
    report = export_tflite(model, tmp_path / "albert.tflite", quantization="int8")
    assert report.path.stat().st_size <= 13_000_000

    texts = read_examples(data_dir / "sst2/dev.tsv").inputs[::10]
    real = model.tokenizer(texts)["padding_mask"] == 1
    found, expected = (
        x.predict(texts, verbose=0)["sequence_output"][real]
        for x in (load_tflite(report.path, threads=1), model)
    )
    lengths = np.linalg.norm(found, axis=1) * np.linalg.norm(expected, axis=1)
    assert ((found * expected).sum(axis=1) / lengths).mean() >= 0.995
