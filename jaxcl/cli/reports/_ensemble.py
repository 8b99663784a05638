"""The report on a `PersonalizedEnsemble`."""

from typing import Any

import numpy as np

from jaxcl import ist
from jaxcl.cli._page import Section, id_text
from jaxcl.cli._terminal import counted

LEADING_EXPERTS = 4


def facts_of(model: Any) -> dict[str, Any]:
    """What `--json` gives."""
    users = model.summary().reset_index().to_dict("records")
    for user, name in zip(users, model.users_, strict=True):
        user |= {
            "user": name,
            "message": ist.Status(user["status"]).message,
            "weights": model.weights(name).astype(float).round(6).tolist(),
            "bias": model.bias(name).astype(float).round(6).tolist(),
        }
    return {
        "kind": "PersonalizedEnsemble",
        "rows": sum(user["rows"] for user in users),
        "experts": list(getattr(model, "feature_names_in_", range(model.n_features_in_))),
        "classes": model.classes_.tolist(),
        "contrasts": model.contrasts_,
        "users": users,
    }


def arranged(facts: dict[str, Any]) -> tuple[list[str], list[Section]]:
    """The same as lines and tables."""
    users, experts = facts["users"], facts["experts"]
    bad = [(id_text(user["user"]), user["message"]) for user in users if user["status"]]
    lines = [
        f"{counted(facts['rows'], 'row')} of {counted(len(users), 'user')}, "
        f"with {counted(len(experts), 'expert')} and {counted(len(facts['classes']), 'class')}."
    ]
    if users:
        own, offline = (
            sum(user[key] * user["rows"] for user in users) / facts["rows"]
            for key in ("error", "offline_error")
        )
        lines.append(
            f"Predicting each row before learning it: {own:.1%} error, "
            f"against {offline:.1%} for the offline model."
        )
    lines.append(f"Users whose status is bad: {len(bad):,}.")

    def leaders(weights: list[list[float]]) -> str:
        mean = np.mean(weights, 0) if weights else np.zeros(0)
        return ", ".join(
            f"{experts[index]}: {mean[index]:.0%}"
            for index in np.argsort(-mean, kind="stable")[:LEADING_EXPERTS]
        )

    rows = [
        (
            id_text(user["user"]),
            f"{user['rows']:,}",
            f"{user['error']:.1%}",
            f"{user['offline_error']:.1%}",
            leaders(user["weights"]),
        )
        for user in users
    ]
    sections = [
        Section("Users", ("user", "rows", "error", "offline error", "largest weights"), rows)
    ]
    return lines, [Section("Bad statuses", ("user", "what to do"), bad)] * bool(bad) + sections
