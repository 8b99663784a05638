import io
import json
import os
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from numpy.testing import assert_allclose

from jaxcl import ContinualClassifier, PersonalizedEnsemble, load, save, stats
from jaxcl.cli._app import COMMANDS, app
from jaxcl.files.updates import locked
from tests.estimators.samples import ballots, blobs

X, Y, TASK = blobs()
FEATURES = pd.DataFrame(X, columns=list("abcdef"))
PETS = b"a,b,c,d,e,y,u\ncat,dog,cat,cat,cat,cat,ann\n"  # Five experts, as `ballots` has.


@pytest.fixture(autouse=True)
def _tables(jaxcl):
    FEATURES.assign(kind=Y, day=TASK).to_csv("data.csv", index=False)
    votes, y, user = ballots()
    pd.DataFrame(votes, columns=list("abcde")).assign(truth=y, who=user).to_csv(
        "votes.csv", index=False
    )


def test_learn_predict_report_forget_and_merge(jaxcl):
    jaxcl("learn model data.csv --label kind --task day")
    assert "already learned" in jaxcl("learn model data.csv --label kind --task day").err
    output = pd.read_csv(
        io.StringIO(jaxcl("predict model data.csv --task day --keep kind --probabilities").out)
    )
    assert list(output) == ["kind", "prediction", "p(0)", "p(1)", "p(2)"]
    assert_allclose(
        output.iloc[:, 2:], ContinualClassifier().fit(X, Y, TASK).predict_proba(X, TASK), atol=1e-3
    )

    facts = json.loads(jaxcl("report model --json").out)
    assert facts["rows"] == len(X)
    assert facts["forecast"]["text"] in jaxcl("report model").out.replace("\n", " ")
    jaxcl("learn other data.csv --label kind --task-name z --ignore day")
    assert "would be lost" in jaxcl("merge data.csv model other", fails=True).err
    jaxcl("merge both model other")
    jaxcl("forget both --task-name 0 --task-name 1")
    assert load("both").tasks_ == ["z"]


def test_ensembles_of_different_users_merge(jaxcl):
    table = pd.read_csv("votes.csv")
    for name, rows in table.groupby(table["who"] == table["who"][0]):
        rows.to_csv(f"{name}.csv", index=False)
        jaxcl(f"adapt {name} {name}.csv --label truth --user who")
    jaxcl("adapt whole votes.csv --label truth --user who")
    jaxcl("merge both True False")
    merged, whole = (
        jaxcl(f"predict {name} votes.csv --user who --probabilities").out
        for name in ("both", "whole")
    )
    assert merged == whole
    assert "both models have user" in jaxcl("merge both both whole", fails=True).err


def test_adapt_predict_report_and_forget_users(jaxcl):
    jaxcl("adapt users votes.csv --label truth --user who --offline votes.csv")
    votes, y, user = ballots()
    expected = PersonalizedEnsemble().fit(votes, y).partial_fit(votes, y, user=user)
    assert (
        jaxcl("predict users votes.csv --user who").out.split()[1:]
        == expected.predict(votes, user).astype(str).tolist()
    )
    facts = json.loads(jaxcl("report users --json").out)
    assert [each["error"] for each in facts["users"]] == expected.summary()["error"].tolist()
    assert "offline model" in jaxcl("report users").out
    jaxcl("forget users --user-name 1")
    assert sorted(load("users").users_) == ["0", "2"]
    assert "not spelled like" in jaxcl("predict users -", b"a,b,c,d,e\n1,0,01,1,\n", fails=True).err
    assert (
        "needs a ContinualClassifier" in jaxcl("learn users data.csv --label kind", fails=True).err
    )


def test_ids_from_python_and_from_a_file_are_the_same_ids(jaxcl):
    save(ContinualClassifier().fit(FEATURES, Y, TASK), "model")
    jaxcl("learn model data.csv --label kind --task day")
    assert (load("model").tasks_, load("model").classes_.tolist()) == ([0, 1], [0, 1, 2])
    assert (
        "would mix"
        in jaxcl("learn model data.csv --label kind --task-name 01 --ignore day", fails=True).err
    )


def test_labels_stay_text_everywhere(jaxcl):
    table = b"a,b,kind\n0,0,=1+1\n9,0,<b>[red]\n0,9,\x1b[2J\n9,9,-1\n"
    jaxcl("learn model - --label kind", table)
    for option in ("", "--spreadsheet"):
        escaped = jaxcl(f"predict model - {option}", table)
        assert (escaped.out.split()[1:], escaped.err) == (
            ["'=1+1", "<b>[red]", r"\x1b[2J", "-1"],
            "",
        )
    as_typed = jaxcl("predict model - --no-spreadsheet", table)
    assert as_typed.out.split()[1:] == ["=1+1", "<b>[red]", "\x1b[2J", "-1"]
    shown = jaxcl("report model").out
    assert "<b>[red]" in shown
    assert "\x1b" not in shown
    jaxcl("report model --html page.html")
    assert "&lt;b&gt;" in Path("page.html").read_text()
    assert "<b>" not in Path("page.html").read_text()


def test_signs_and_numbers_are_not_escaped_but_formulas_are(jaxcl):
    harmless = ["+", "-", "--", "-1e-05", "+3.5%", "-1,5", "a=b", "no\N{NO-BREAK SPACE}break"]
    formulas = ["-1+2", "+cmd|x", "@SUM(1)", "=A1"]
    jaxcl("learn model data.csv --label kind --ignore day")
    table = FEATURES[:12].assign(note=harmless + formulas).to_csv(index=False).encode()
    output = pd.read_csv(io.StringIO(jaxcl("predict model - --keep note", table).out), dtype=str)
    assert output["note"].tolist() == harmless + [f"'{each}" for each in formulas]


def test_the_cache_of_programs_stays_within_its_limit(tmp_path):
    old = tmp_path / "jaxcl" / "from-an-unlimited-cache"
    old.parent.mkdir()
    old.touch()
    program = """
import jax, numpy
from jaxcl.cli import models
models.CACHE_BYTES = 10_000
models.start_jax()
for size in range(12):
    jax.jit(jax.numpy.sin)(numpy.ones(size))
"""
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path), "JAX_COMPILATION_CACHE_DIR": ""}
    environment["PYTHONPATH"] = str(Path(__file__).parents[2])
    subprocess.run([sys.executable, "-c", program], env=environment, check=True)
    sizes = [each.stat().st_size for each in old.parent.rglob("*-cache") if each != old]
    assert 1 < len(sizes) < 12
    assert sum(sizes) <= 10_000


def test_a_second_command_waits_and_no_update_is_lost():
    command = [
        sys.executable,
        "-m",
        "jaxcl",
        "learn",
        "model",
        "data.csv",
        "--label",
        "kind",
        "--task",
        "day",
    ]
    with locked(Path("model")):
        second = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
        assert "Waiting" in second.stderr.readline()
        save(ContinualClassifier().fit(FEATURES, Y, 7), "model")
    second.communicate()
    assert load("model").tasks_ == [0, 1, 7]


@pytest.mark.parametrize("command", ["", *COMMANDS])
def test_help_has_an_example(jaxcl, command):
    assert "Example: jaxcl" in jaxcl(f"{command} --help").out


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("predict nothing data.csv", "nothing: No such file"),
        ("learn model data.csv --label kind --task day --task-name x", "cannot be used together"),
        ("learn model data.csv --label kind --set rule=best", "rule must be one of"),
        ("learn model data.csv --label kind --set colour=red", "The names are"),
        ("report data.csv", "not a jaxcl model"),
        ("demo --figure nowhere/demo.png", "nowhere does not exist"),
    ],
)
def test_mistakes_get_one_plain_message(jaxcl, command, message):
    assert message in jaxcl(command, fails=True).err


def test_likely_slips_get_a_warning(jaxcl):
    table = b"a,b,kind\n0,0,cat\n1,1,Cat.\n"
    assert "['Cat.', 'cat']" in jaxcl("learn model - --label kind", table).err
    assert "warning" not in jaxcl("learn model - --label kind --again", table).err


def test_a_column_that_is_no_expert_gets_a_warning(jaxcl):
    votes = b"a,b,c,d,note,truth,who\n0,1,0,1,seen,0,ann\n0,1,0,1,seen,1,ann\n"
    assert "no label did: 'seen'" in jaxcl("adapt users - --label truth --user who", votes).err


def test_commands_that_change_a_model_choose_so_that_readers_need_not(jaxcl, searches):
    jaxcl("learn other data.csv --label kind --task-name z --ignore day")
    for change in (
        "learn model data.csv --label kind --task day",
        "merge model model other",
        "forget model --task-name z",
    ):
        jaxcl(change)
        assert searches
        searches.clear()
        for read in ("predict model data.csv --task day --probabilities", "report model"):
            jaxcl(read)
        assert not searches


def test_predict_loads_neither_scikit_learn_nor_optax(jaxcl):
    jaxcl("learn model data.csv --label kind --task day")
    command = [sys.executable, "-X", "importtime", "-m", "jaxcl", "predict", "model", "data.csv"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert result.stdout == jaxcl("predict model data.csv").out
    loaded = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert loaded & {"pandas", "sklearn", "optax"} == {"pandas"}


def test_rows_are_kept_even_if_no_rule_can_be_made_yet(jaxcl):
    learned = jaxcl('learn model data.csv --label kind --task day --set task_weights={"z":2}')
    assert "cannot predict as it is" in learned.err
    assert (
        "warning" not in jaxcl("learn model data.csv --label kind --task-name z --ignore day").err
    )


def test_a_column_of_weights(jaxcl):
    weights = 1 + 9 * (Y == 0)
    FEATURES.assign(kind=Y, w=weights).to_csv("weighted.csv", index=False)
    jaxcl("learn model weighted.csv --label kind --weight w")
    expected = ContinualClassifier().fit(X, Y, sample_weight=weights).predict_proba(X)
    assert_allclose(load("model").predict_proba(X), expected, atol=1e-3)
    command = "learn new - --label y --weight w"
    assert "row 3, column 'w'" in jaxcl(command, b"a,y,w\n0,p,1\n1,q,-1\n", fails=True).err
    assert "Learned 1 row." in jaxcl(command, b"a,y,w\n0,p,1\n1,q,0\n").err
    assert "above zero" in jaxcl(command, b"a,y,w\n0,p,0\n1,q,0\n", fails=True).err
    assert "another role" in jaxcl("learn new data.csv --label kind --weight kind", fails=True).err


def test_a_file_of_cells_is_no_model_for_a_command(jaxcl):
    save(stats.init(1, 2, 3), "cells")
    for command in ("predict cells data.csv", "report cells"):
        assert "holds a Cells" in jaxcl(command, fails=True).err


@pytest.mark.parametrize("command", ["learn", "learn model data.csv", "predict model"])
def test_a_missing_argument_is_refused(command, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["jaxcl", *command.split()])
    with pytest.raises(SystemExit, match="2"):
        app()
    assert "Missing" in capsys.readouterr().err


def test_predict_warns_of_votes_and_users_that_look_like_known_ones(jaxcl):
    jaxcl("adapt users - --label y --user u", PETS)
    notices = jaxcl("predict users - --user u", b"a,b,c,d,e,u\nDog,cat,,,,Ann\n").err
    assert "['dog', 'Dog']" in notices
    assert "['ann', 'Ann']" in notices
    assert not jaxcl("predict users - --user u", b"a,b,c,d,e,u\ndog,,,,,bo\n").err


def test_an_ensembles_stray_votes_of_every_chunk_are_named_in_one_warning(jaxcl):
    jaxcl("adapt users - --label y --user u", PETS)
    table = b"a,b,c,d,e\nearly,dog,,,\n" + b"cat,dog,,,\n" * 2**15 + b"cat,late,,,\n"
    [notice] = jaxcl("predict users -", table).err.splitlines()
    assert notice.endswith("abstentions: 'early', 'late'")


def test_a_number_spelled_two_ways_and_a_wild_row_get_warnings(jaxcl):
    jaxcl("learn model data.csv --label kind --ignore day")
    notices = jaxcl("learn model - --label kind", b"a,b,c,d,e,f,kind\n\n0,-9999,0,0,0,0,1.0\n").err
    assert "['1', '1.0']" in notices
    assert "standard input, row 3, column 'b': -9999 lies far outside" in notices
    notices = jaxcl("predict model -", b"f,e,d,c,b,a\n0,0,0,0,0,0\n0,0,0,0,-9999,0\n").err
    assert "standard input, row 3, column 'b': -9999 lies far outside" in notices


def test_a_carriage_return_stays_within_its_cell(jaxcl):
    table = b'a,y\n0,"x\r=1+1"\n9,z\n'
    jaxcl("learn model - --label y", table)
    output = jaxcl("predict model - --keep y --spreadsheet", table).out
    assert output == 'y,prediction\n"x\r=1+1","x\r=1+1"\nz,z\n'


def test_set_is_applied_even_if_the_table_was_learned(jaxcl):
    command = "learn model data.csv --label kind"
    jaxcl(command)
    jaxcl(f"{command} --set rule=ridge")
    assert "rule must be" in jaxcl(f"{command} --set rule=best", fails=True).err
    assert (load("model").rule, load("model").counts_.sum()) == ("ridge", len(X))


def test_a_page_replaces_no_model_table_or_link(jaxcl):
    for name in ("model", "other"):
        jaxcl(f"learn {name} data.csv --label kind")
    Path("table").write_bytes(Path("data.csv").read_bytes())
    Path("rows.xml").write_text("<rows><row/></rows>")
    for name in ("model", "other", "data.csv", "table", "rows.xml"):
        assert "would be lost" in jaxcl(f"report model --html {name}", fails=True).err
    assert "no/page was not written" in jaxcl("report model --html no/page", fails=True).err
    Path("link").symlink_to("page.html")
    jaxcl("report model --html link")
    assert Path("link").is_symlink()
    assert "<table>" in Path("page.html").read_text()


def test_any_user_may_open_the_lock():
    with locked(Path("model")):
        assert Path(".model.lock").stat().st_mode & 0o666 == 0o666


def test_predict_adds_sets_and_marks_novel_rows(jaxcl):
    jaxcl("learn model data.csv --label kind")
    assert "keep_rows" in jaxcl("predict model data.csv --sets 0.9", fails=True).err
    jaxcl("learn kept data.csv --label kind --ignore day --set keep_rows=100")
    rows = FEATURES.copy()
    rows.loc[0] += 50
    table, model = rows.to_csv(index=False).encode(), load("kept")
    output = pd.read_csv(io.StringIO(jaxcl("predict kept - --sets 0.95 --novel", table).out))
    assert list(output) == ["prediction", "set", "novelty", "novel"]
    expected = [model.classes_[row].tolist() for row in model.predict_set(rows, 0.95)]
    assert output["set"].map(json.loads).tolist() == expected
    assert output["novel"].tolist() == model.is_novel(rows).tolist()
    assert output["novelty"].argmax() == 0
    assert jaxcl("predict kept - --false-alarms 0.3", table).out.count("True") > 100
    assert json.loads(jaxcl("report kept --json").out)["forecast"]["measured"]


def test_forget_a_class_and_share_a_feature_map(jaxcl):
    jaxcl("learn first data.csv --label kind --set rule=kernel --set random_features=48")
    for name in ("north", "south"):
        jaxcl(f"learn {name} data.csv --label kind --task-name {name} --map-of first")
    jaxcl("merge all north south")
    assert "unknown class '9'" in jaxcl("forget all --class-name 9", fails=True).err
    jaxcl("forget all --class-name 2 --task-name north")
    model = load("all")
    assert (model.classes_.tolist(), model.tasks_) == (["0", "1"], ["south"])
    assert model.feature_map_.equals(load("first").feature_map_)
