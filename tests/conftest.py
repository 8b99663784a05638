"""Fixtures that several test files share."""

import jax
import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("seeded")


@pytest.fixture
def x64():
    """Let JAX compute in float64 for one test."""
    with jax.enable_x64():
        yield


@pytest.fixture
def compilations():
    """A list that grows by one each time a program is built."""
    events = []

    def listen(event, *_, **__):
        if event.endswith("jaxpr_to_mlir_module_duration"):
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.fixture
def searches(monkeypatch):
    """A list that grows by one each time a classifier scores a rule on held-out folds."""
    from jaxcl.selection import held_out

    calls, turns = [], held_out.turns
    monkeypatch.setattr(held_out, "turns", lambda *a, **k: calls.append(a) or turns(*a, **k))
    return calls
