"""The commands on a stream that drifts."""

import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from jaxcl import OnlineClassifier

X = pd.DataFrame(np.random.default_rng(0).normal(size=(900, 2)).round(3), columns=["a", "b"])
TABLE = X.assign(kind=np.where((X["a"] > 0) ^ (X.index >= 600), "<up>", "down"))


@pytest.fixture
def learned(jaxcl):
    TABLE[:320].to_csv("first.csv", index=False)
    TABLE[320:].to_csv("second.csv", index=False)
    jaxcl("learn m first.csv --label kind --online")
    return jaxcl("learn m second.csv --label kind")


def test_the_commands_give_pythons_results(jaxcl, learned):
    model = OnlineClassifier().fit(X, TABLE["kind"])
    assert str(model.running_error()) in learned.out + learned.err
    predicted = pd.read_csv(io.StringIO(jaxcl("predict m first.csv").out))
    assert predicted["prediction"].tolist() == model.predict(X[:320]).tolist()
    report = json.loads(jaxcl("report m --json").out)
    assert report["drifts"] == model.drifts_ != []
    assert_allclose(report["running_error"]["error"], model.running_error().error)
    assert str(model.drifts_[0]) in (text := jaxcl("report m").out)
    changes = (TABLE["kind"] != TABLE["kind"].shift()).mean()
    assert f"against {changes:.1%} for repeating the last label" in " ".join(text.split())
    jaxcl("report m --html page.html")
    page = Path("page.html").read_text()
    assert ("<svg" in page or "<img" in page, "<up>" in page) == (True, False)


@pytest.mark.usefixtures("learned")
@pytest.mark.parametrize(
    "command",
    [
        "learn m first.csv --label kind --task-name t",
        "learn m first.csv --label kind --weight a",
        "learn new first.csv --label kind --online --groups a",
        "forget m --class-name down",
        "merge new m copy",
    ],
)
def test_what_a_stream_cannot_do_is_refused(jaxcl, command):
    Path("copy").write_bytes(before := Path("m").read_bytes())
    assert "online" in jaxcl(command, fails=True).err.lower()
    assert (Path("m").read_bytes(), Path("new").exists()) == (before, False)


def test_a_sorted_table_starts_no_stream(jaxcl):
    TABLE.sort_values("kind").to_csv("sorted.csv", index=False)
    assert "sorted by class" in jaxcl("learn m sorted.csv --label kind --online", fails=True).err
    assert not Path("m").exists()
    assert "sorted" not in jaxcl("learn m sorted.csv --label kind --online --keep-order").err
    assert Path("m").exists()
