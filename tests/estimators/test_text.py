"""Text, with the real sentence model, which is fetched once."""

import io
import os
import shutil

import huggingface_hub
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxcl
from jaxcl import ContinualClassifier
from jaxcl.tables import sentences
from tests.cli.conftest import jaxcl as command  # noqa: F401
from tests.runtime import session_of

SAID = {
    "card": ["I lost my card", "someone stole my debit card", "my credit card is missing"],
    "weather": ["will it rain tomorrow", "is it sunny outside", "how cold is it today"],
}
TEXTS, Y = [text for texts in SAID.values() for text in texts], np.repeat(list(SAID), 3)
ASKED = ["I can't find my Visa", "should I expect snow this week"]


@pytest.fixture
def folder(tmp_path):
    for file in sentences.FILES:
        (tmp_path / "own" / file).parent.mkdir(exist_ok=True, parents=True)
        shutil.copy(
            huggingface_hub.hf_hub_download(sentences.DEFAULT_MODEL, file), tmp_path / "own" / file
        )
    return tmp_path / "own"


def test_embeddings_are_the_published_models_whatever_the_batch(data_folder):
    texts = pd.read_csv(data_folder / "text" / "banking77_train.csv")["text"][:60].tolist()
    encoder = sentences.encoder(sentences.DEFAULT_MODEL)
    expected = np.load(data_folder / "text" / "banking77_minilm.npz")["X"][:60]
    assert_allclose(encoder(texts), expected, atol=1e-3)
    assert_array_equal(encoder(texts[5:8]), encoder(texts)[5:8])


def test_a_list_of_texts_or_a_column_beside_others(tmp_path):
    jaxcl.save(ContinualClassifier(text="said").fit(TEXTS, Y), tmp_path / "m")
    assert jaxcl.load(tmp_path / "m").predict(pd.Series(ASKED)).tolist() == list(SAID)
    frame = pd.DataFrame({"by": ["app", "web"] * 3, "said": TEXTS})
    model = ContinualClassifier(text="said", missing="impute").fit(frame, Y)
    odd = pd.DataFrame({"said": [*ASKED, None, "long " * 9000], "by": "app"})
    assert model.predict(odd)[:2].tolist() == list(SAID)
    for each in (model, ContinualClassifier(text="said", missing="impute").fit(odd, [0, 1, 1, 0])):
        jaxcl.export(each, tmp_path / "m.onnx")
        session, given = session_of(tmp_path / "m.onnx"), {}
        given["X"] = sentences.encoder(sentences.DEFAULT_MODEL)(odd["said"].fillna("").tolist())
        given["X"][2], given["categories"] = np.nan, odd[["by"]].to_numpy(object)
        assert_allclose(session.run(None, given)[1], each.predict_proba(odd), atol=1e-4)
    with pytest.raises(ValueError, match="only fit"):
        model.set_params(text=None).partial_fit(frame, Y)


def test_a_model_is_known_by_its_files(folder, tmp_path):
    ours = ContinualClassifier(text="said").fit(TEXTS[:3], Y[:3])
    jaxcl.save(
        ContinualClassifier(text="said", text_model=folder).fit(TEXTS[3:], Y[3:]), tmp_path / "m"
    )
    assert ours.merge(jaxcl.load(tmp_path / "m")).predict(ASKED).tolist() == list(SAID)
    other = folder.rename(tmp_path / "other")
    with (other / "tokenizer.json").open("a") as file:
        file.write("\n")
    with pytest.raises(ValueError, match="text models differ"):
        ours.merge(ContinualClassifier(text="said", text_model=other).fit(TEXTS, Y))
    with pytest.raises(ValueError, match="text models differ"):
        ours.set_params(text_model=other).predict(ASKED)


def test_a_model_that_cannot_be_had_is_named(monkeypatch, tmp_path):
    def offline(*_, **__):
        raise ConnectionError("no network")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", offline)
    for name, cause in [("some/model", "'some/model'.*no network.*folder"), (tmp_path, "lacks")]:
        with pytest.raises(ValueError, match=cause):
            ContinualClassifier(text="said", text_model=name).fit(TEXTS, Y)


def test_the_commands(command, folder):  # noqa: F811
    pd.DataFrame({"Said": TEXTS, "about": Y}).to_csv("a.csv", index=False)
    pd.DataFrame({"said": ASKED}).to_csv("b.csv", index=False)
    assert "text: 'Said'" in command("learn m a.csv --label about --text said --text-model own").err
    pd.DataFrame({"said": [f"{x} again" for x in TEXTS], "about": Y}).to_csv("a.csv", index=False)
    command("learn m a.csv --label about")
    folder.rename("moved")
    predicted = command("predict m b.csv --novel --text-model moved").out
    assert pd.read_csv(io.StringIO(predicted))["prediction"].tolist() == list(SAID)


@pytest.mark.parametrize("given", [None, "0"])
def test_telemetry_is_off_unless_the_user_chose(given, monkeypatch):
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "0")
    if given is None:
        monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    sentences.SentenceEncoder(sentences.SentenceFiles(sentences.DEFAULT_MODEL, None), True)
    assert os.environ["ORT_DISABLE_TELEMETRY"] == (given or "1")
