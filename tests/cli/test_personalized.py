"""The commands on a saved `PersonalizedClassifier`."""

import json
from pathlib import Path

from jaxcl import load, save

SAVED = Path(__file__).parents[1] / "data" / "personalized" / "personalized-format-4.jaxcl"


def test_merge_report_and_forget(jaxcl):
    save(load(SAVED).forget("ann"), "bo")
    save(load(SAVED).forget("bo"), "ann")
    jaxcl("merge all ann bo")
    assert load("all").summary().equals(load(SAVED).summary())
    assert "2 users, with the classes 'walk', 'run', 'swim'" in jaxcl("report all").out
    jaxcl("forget all --user-name bo")
    facts = json.loads(jaxcl("report all --json").out)
    assert (facts["classes"], facts["rows"]) == (["walk", "run"], 20)
    assert b"swim" not in Path("all").read_bytes()
    jaxcl("forget all --user-name ann")
    assert "0 users" in jaxcl("report all").out
    assert "holds a PersonalizedClassifier" in jaxcl("predict all rows.csv", fails=True).err
