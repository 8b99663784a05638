"""Sentence models as repositories and folders hold them. Each is made here: a table of vectors."""

import json
import shutil
from dataclasses import replace
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import onnx
import pytest
import tokenizers
from numpy.testing import assert_allclose
from onnx import helper

import jaxcl
from jaxcl import ContinualClassifier
from jaxcl._host.notices import UnreadableTextWarning
from jaxcl.tables import sentences

WORDS = ["[UNK]", "[CLS]", "[SEP]", "a", "b", "c", "query"]
VECTORS = np.random.default_rng(0).normal(size=(len(WORDS), 4)).astype(np.float32)
POOLING, TOKENS = "1_Pooling/config.json", "sentence_bert_config.json"
PROMPTS = {"prompts": {"ask": "query ", "other": "c "}, "default_prompt_name": "ask"}
PROMPTED = {"config_sentence_transformers.json": PROMPTS}


def make(folder, settings=(), vectors=VECTORS):
    """Write a model whose weights are in a file of their own."""
    shutil.rmtree(folder, ignore_errors=True)
    for name in ("onnx", "1_Pooling"):
        (folder / name).mkdir(parents=True)
    words = tokenizers.models.WordLevel({word: at for at, word in enumerate(WORDS)}, "[UNK]")
    tokenizer = tokenizers.Tokenizer(words)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    ends = {"type": "BertProcessing", "cls": ["[CLS]", 1], "sep": ["[SEP]", 2]}
    described = json.loads(tokenizer.to_str()) | {"post_processor": ends}
    (folder / "tokenizer.json").write_text(json.dumps(described))
    kind = helper.np_dtype_to_tensor_dtype(vectors.dtype)
    graph = helper.make_graph(
        [helper.make_node("Gather", ["vectors", "input_ids"], ["out"])],
        "words",
        [helper.make_tensor_value_info("input_ids", onnx.TensorProto.INT64, ["texts", "tokens"])],
        [helper.make_tensor_value_info("out", kind, None)],
        [onnx.numpy_helper.from_array(vectors, "vectors")],
    )
    network = helper.make_model(graph, ir_version=7, opset_imports=[helper.make_opsetid("", 13)])
    apart = {"save_as_external_data": True, "location": "model.onnx_data", "size_threshold": 0}
    onnx.save(network, folder / "onnx/model.onnx", **apart)
    for name, contents in dict(settings).items():
        (folder / name).write_text(json.dumps(contents))
    sentences.encoder.cache_clear()  # as in a new process
    return str(folder)


def pooled(words, pool=np.mean):
    vector = pool(VECTORS[[WORDS.index(word) for word in words.split()]], 0)
    return vector / np.linalg.norm(vector)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, pooled("[CLS] a b [SEP]")),
        (
            {POOLING: {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}},
            pooled("[CLS]"),
        ),
        ({POOLING: {"pooling_mode": "lasttoken"}}, pooled("[SEP]")),
        ({POOLING: {"pooling_mode_max_tokens": True}}, pooled("[CLS] a b [SEP]", np.max)),
        ({POOLING: {"pooling_mode": "weightedmean"}}, pooled("[CLS] a a b b b" + " [SEP]" * 4)),
        ({TOKENS: {"max_seq_length": 3}}, pooled("[CLS] a [SEP]")),
        (PROMPTED, pooled("[CLS] query a b [SEP]")),
        (PROMPTED | {POOLING: {"include_prompt": False}}, pooled("a b [SEP]")),
    ],
)
def test_a_folders_settings_are_followed(tmp_path, settings, expected):
    assert_allclose(sentences.encoder(make(tmp_path, settings))(["a b"])[0], expected, atol=1e-6)


def test_long_texts_in_float16_do_not_overflow(tmp_path):
    settings = {TOKENS: {"max_seq_length": 4096}}
    encoder = sentences.encoder(make(tmp_path, settings, np.float16(1000 * VECTORS)))
    assert_allclose(encoder(["a " * 3000])[0], pooled("a"), atol=2e-3)


@pytest.mark.parametrize("change", [{"vectors": -VECTORS}, {"settings": PROMPTED}])
def test_other_weights_or_settings_are_another_model(tmp_path, change):
    model = ContinualClassifier("ridge", text="said", text_model=make(tmp_path))
    model.fit(["a", "b"], [0, 1])
    make(tmp_path, **change)
    with pytest.raises(ValueError, match="text models differ"):
        model.predict(["a"])


def test_a_model_of_an_earlier_format_reads_text_as_it_learned_it(tmp_path):
    folder = make(tmp_path, PROMPTED)
    digest = sentences.encoder(folder, None, True).digest
    known = replace(sentences.embed({0: []}, folder, None)[0], digest=digest, plain=True)
    found = sentences.embed({0: ["a"]}, folder, known)[1][0][0]
    assert_allclose(found, pooled("[CLS] a [SEP]"), atol=1e-6)


def test_a_saved_model_fetches_the_commit_that_it_learned_with(tmp_path, monkeypatch):
    def download(name, file, revision):
        commit = newest if revision == "main" else revision
        if not (tmp_path / commit / file).exists():
            error = huggingface_hub.errors.EntryNotFoundError(file)
            error.response = SimpleNamespace(status_code=404)
            raise error
        (fetched := tmp_path / "cache" / commit / file).parent.mkdir(exist_ok=True, parents=True)
        return str(shutil.copy(tmp_path / commit / file, fetched))

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    make(tmp_path / (newest := "first"), PROMPTED)
    model = ContinualClassifier("ridge", text="said", text_model="some/model")
    jaxcl.save(model.fit(["a", "b"], [0, 1]), tmp_path / "saved")
    shutil.rmtree(tmp_path / "cache")
    make(tmp_path / (newest := "second"), vectors=-VECTORS)
    assert jaxcl.load(tmp_path / "saved").predict(["a", "b"]).tolist() == [0, 1]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("texts", [["😀", "a"], ["สวัสดี", "a"], ["a b c 😀", "a b c 😡"]])
def test_texts_that_the_sentence_model_cannot_read_are_named(tmp_path, texts):
    model = ContinualClassifier("ridge", text="said", text_model=make(tmp_path))
    model.fit(["a b c 😀", "b"], [0, 1])
    with pytest.warns(UnreadableTextWarning, match=f"cannot read '{texts[0]}'"):
        model.predict(texts)
