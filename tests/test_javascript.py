"""The JavaScript example: its command in Node, and its page in headless Chromium."""

import functools
import http.server
import json
import os
import runpy
import shutil
import subprocess
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from playwright.sync_api import expect, sync_playwright

import jaxcl
from tests.test_export import TOLERANCE, odd_rows, table

EXAMPLE = Path(__file__).parents[1] / "examples/javascript"
OFFLINE = "background-networking", "component-update", "gpu", "quic", "sync"


def program(name):
    """Find a program, or else skip the test. `.ci/run` forbids the skip."""
    stop = pytest.fail if os.environ.get("JAXCL_NEEDS_BROWSER") else pytest.skip
    return shutil.which(name) or stop(f"{name} is not on PATH")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    unwanted = shutil.ignore_patterns("node_modules", "package-lock.json")
    folder = shutil.copytree(EXAMPLE, tmp_path_factory.mktemp("js") / "example", ignore=unwanted)
    install = ["install", "--ignore-scripts", "--no-audit", "--no-fund", "--prefer-offline"]
    subprocess.run([program("npm"), *install], cwd=folder, check=True)
    return folder


@pytest.fixture
def page(folder):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler)
    with server, sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=program("chromium"),
            args=["--no-first-run", *(f"--disable-{each}" for each in OFFLINE)],
            chromium_sandbox=os.geteuid() != 0,  # As root, Chromium starts only without it.
        )
        threading.Thread(target=server.serve_forever, daemon=True).start()
        expect.set_options(timeout=60_000)
        yield browser.new_page(base_url=f"http://127.0.0.1:{server.server_port}")
        server.shutdown()


@pytest.mark.filterwarnings("ignore:Categories that were never learned")
def test_the_command_predicts_as_python_does(folder):
    (frame, y), (rows, inputs), path = table(), odd_rows(), folder / "model.onnx"
    frame["size"], rows["size"] = frame["size"] + 1.7e9, rows["size"] + 1.7e9
    inputs["X"] = rows[["age", "size", "blank"]].to_numpy(float)
    jaxcl.export(model := jaxcl.ContinualClassifier(missing="impute").fit(frame, y), path)
    given = json.dumps({name: own.tolist() for name, own in inputs.items()}).replace("NaN", "null")
    printed = subprocess.check_output([program("node"), folder / "predict.mjs", path, given])
    answers = pd.DataFrame(map(json.loads, printed.splitlines()))
    assert_allclose(answers.probabilities.tolist(), model.predict_proba(rows), 0, TOLERANCE)
    assert_array_equal(answers.label, model.predict(rows))


def test_the_page_learns_as_python_does_and_remembers(folder, page):
    made = runpy.run_path(str(folder / "make_models.py"))
    users, teal, name = made["users"], [[0x1F, 0x9E, 0x9A]], "<b>teal</b>"
    shipped, answer, asked = made["shipped"].predict_proba(teal), page.locator("#answer"), []
    page.on("request", lambda request: asked.append(request.url))

    def teach(name):
        page.fill("#name", name)
        page.press("#name", "Enter")

    page.goto("/")
    expect(answer).to_have_text(first := made["shipped"].predict(teal)[0])
    page.click("#pass")
    page.fill("#colour", "#1f9e9a")
    page.get_by_role("button", name="blue").click()
    expect(answer).to_have_text("blue")
    teach(name)
    expect(answer).to_have_text(name)

    page.reload()
    expect(answer).to_have_text(name)
    expect(page.locator("#note")).to_have_text("Colours learned: 3")
    read = "all => all.map(each => parseFloat(each.style.getPropertyValue('--share')) / 100)"
    users.partial_fit(teal * 3, [None, "blue", name], np.tile(shipped, (3, 1)))
    expected = users.predict_proba(teal, shipped)[0]
    assert_allclose(page.locator("#names button").evaluate_all(read), expected, 0, TOLERANCE)

    for each in "abcd":
        teach(each)
    expect(page.locator("#note")).to_have_text("There is room for only 4 names of your own.")
    page.click("#forget")
    expect(answer).to_have_text(first)
    page.reload()
    expect(page.locator("#note")).to_have_text("Colours learned: 0")
    assert all(url.startswith(page.url) for url in asked)
