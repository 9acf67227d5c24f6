"""The ES module in Node, and the build's page in Chromium."""

import json
import shutil
import subprocess
from dataclasses import replace
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread

import numpy as np
import pytest
from PIL import Image
from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.support.wait import WebDriverWait

import qcompile
from qcompile.training import Recipe, train
from support import mask_folders, require, require_target, save_image, voc_folder

NAMES = [f'<img src=x onerror="document.title={n}"> é&amp;' for n in range(10)]


@pytest.fixture(scope="module")
def browser():
    require(shutil.which("chromedriver"), "chromium and chromium-driver")
    options = webdriver.ChromeOptions()
    offline = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    for flag in ("--headless", "--no-sandbox", "--disable-dev-shm-usage", offline):
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        yield driver


class Page:
    def __init__(self, browser, address):
        self.browser, self.address = browser, address

    def open(self, graph):
        qcompile.build(graph, "wasm", "web")
        self.browser.get(f"{self.address}/web/")
        self.status_with("Ready")

    def status_with(self, words):
        status = self.browser.find_element(By.ID, "status")
        WebDriverWait(self.browser, 60, 0.05).until(lambda _: words in status.text)
        return status.text

    def give(self, file):
        """The status, and the list of results."""
        self.browser.find_element(By.ID, "file").send_keys(str(Path(file).resolve()))
        status = self.status_with(Path(file).name)
        return status, [item.text for item in self.browser.find_elements(By.TAG_NAME, "li")]


@pytest.fixture
def page(browser, tmp_path):
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        Thread(target=server.serve_forever).start()
        yield Page(browser, f"http://127.0.0.1:{server.server_port}")
        server.shutdown()


def test_the_page_classifies_a_photo_and_refuses_other_files(page, digits_graph):
    page.open(replace(digits_graph, metadata={**digits_graph.metadata, "classes": NAMES}))
    (sample,), (label,) = qcompile.data.load_data("digits").test.load(np.arange(1))
    save_image("digit.png", np.kron(sample[0] * 255, np.ones((9, 9))).astype(np.uint8))
    status, results = page.give("digit.png")
    assert " ms" in status and results[0].startswith(NAMES[label])
    assert not page.browser.find_elements(By.TAG_NAME, "img")

    Path("notes.png").write_text("not a photo")
    assert page.give("notes.png") == ("notes.png is not a photo that this browser can read.", [])


def test_the_page_shows_a_segmenters_classes(page):
    settings = {"model": "unet:width=8,depth=2", "method": "int8", "steps": 60, "lr": 0.01}
    page.open(train(Recipe.of(settings, {"data": mask_folders("scenes")}), "run").graph())
    _, results = page.give("scenes/test/2.png")
    assert len(results) > 1 and results[0].startswith("0 (")


SCRIPT = """
import { readFileSync } from "node:fs";
import { load } from "./web/model.mjs";
const model = await load();
const refusal = (call) => { try { call(); } catch (error) { return error.message; } };
const result = model.runPhoto({ data: readFileSync("photo.rgba"), width: 192, height: 128 });
const input = new Float32Array(model.inputShapes[0].reduce((a, b) => a * b)).fill(NaN);
console.log(JSON.stringify({
  boxes: model.findBoxes(result, 0.2),
  refusals: [() => model.run([1]), () => model.run(input)].map(refusal),
}));
"""


def test_the_module_finds_the_boxes_that_the_command_line_does(cli):
    require_target("wasm")
    voc_folder("voc")
    model = "retinanet18:width=16,backbone_width=8,levels=3,depth=1,anchor=2"
    settings = {"model": model, "method": "float", "steps": 60, "lr": 0.01, "augment": []}
    graph = train(Recipe.of(settings, {"data": "voc", "batch_size": 8}), "run").graph()
    photo = Image.open("voc/JPEGImages/image0.png").resize((192, 128))
    photo.save("photo.png")
    Path("photo.rgba").write_bytes(photo.convert("RGBA").tobytes())
    Path("script.mjs").write_text(SCRIPT)
    qcompile.build(graph, "wasm", "web")
    printed = json.loads(subprocess.check_output(["node", "script.mjs"]))

    cli("run", "web", "photo.png", "--min-score", 0.2, "--out", "boxes.npy")
    expected = np.load("boxes.npy")
    assert len(expected) >= 2
    columns = "left", "top", "right", "bottom", "label", "score"
    boxes = [[box[column] for column in columns] for box in printed["boxes"]]
    np.testing.assert_allclose(boxes, expected, atol=0.01)
    assert "Float32Array" in printed["refusals"][0] and "not finite" in printed["refusals"][1]
