"""Intents as sentence embeddings, which are made once and kept in the output folder."""

import numpy as np
import pandas as pd

from benchmarks.common import tables
from jaxcl import datasets

ENCODER = "Xenova/all-MiniLM-L6-v2"  # the ONNX form of sentence-transformers/all-MiniLM-L6-v2


def embed(texts):
    """Mean-pooled embeddings of unit length."""
    import huggingface_hub
    import onnxruntime
    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_pretrained(ENCODER)
    tokenizer.padding = None
    tokens = [encoding.ids for encoding in map(tokenizer.compile().encode, texts)]
    path = huggingface_hub.hf_hub_download(ENCODER, "onnx/model.onnx")
    encoder, X = onnxruntime.InferenceSession(path), np.zeros((len(texts), 384), np.float32)
    for rows in pd.Series(texts).groupby(list(map(len, tokens))).indices.values():
        ids = np.array([tokens[row] for row in rows], np.int64)
        inputs = {"input_ids": ids, "attention_mask": 0 * ids + 1, "token_type_ids": 0 * ids}
        X[rows] = encoder.run(None, inputs)[0].sum(1)
    return X / np.linalg.norm(X, axis=1, keepdims=True)


def _clinc(folder):
    place = datasets.locate(folder, "text")
    paths = [place / f"clinc150_{split}.csv" for split in ("train", "test")]
    if not all(path.is_file() for path in paths):
        raise FileNotFoundError(
            f"CLINC150 is missing. Write {paths[0]} and {paths[1].name}, with the columns text and "
            "label, from https://github.com/clinc/oos-eval."
        )
    rows = pd.concat(map(pd.read_csv, paths), keys=[False, True]).query("label != 'oos'")
    return {
        "X": embed(rows["text"].tolist()),
        "y": pd.factorize(rows["label"], sort=True)[0],
        "is_test": rows.index.get_level_values(0).to_numpy(bool),
    }


def load(name, arguments):
    """X, y and is_test of "Banking77" or "CLINC150", without out-of-scope rows."""
    if name == "Banking77":
        data = tables.load(name, arguments.data)
    else:
        path = arguments.out / "clinc150_minilm.npz"
        if not path.is_file():
            path.parent.mkdir(parents=True, exist_ok=True)
            np.savez(path, **_clinc(arguments.data))
        data = np.load(path)
    return data["X"].astype(np.float32), data["y"].astype(int), data["is_test"]
