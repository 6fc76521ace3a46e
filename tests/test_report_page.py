import hashlib
import json
import shutil

import pytest
from helpers import cli_json, copy_of, key_of
from playwright.sync_api import sync_playwright

import silomark

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed")


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-quic"])


def opened(browser, path, width):
    """Open a page, and check that it is self-contained, inert and no wider than the window."""
    page, requests, complaints = browser.new_page(viewport={"width": width, "height": 900}), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: complaints.append(message.text))
    page.goto(path.as_uri())
    assert requests == [path.as_uri()]
    assert not complaints
    assert page.locator("script").count() == 0
    assert "<script>St. Mary's</script>" in page.inner_text("body")
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    return page


@pytest.mark.parametrize("width", [1200, 380])
def test_run_page(browser, run, width):
    page = opened(browser, run / "report.html", width)
    report = json.loads((run / "report.json").read_text())
    assert "carries the owner's mark" in page.inner_text("#verdict")
    assert f"{report['accuracy']:.3f}" in page.inner_text(".tiles")
    assert set(page.locator("h2").all_inner_texts()) >= {
        *("Accuracy by round", "The mark's strength"),
        *("Time and bytes by phase", "What each party could see"),
    }
    charts = [chart.bounding_box() for chart in page.locator("figure svg").all()]
    assert len(charts) == 3
    assert all(box["width"] > 300 and box["height"] > 150 for box in charts)


def test_site_page(browser, run):
    page = opened(browser, run / "sites/north/report.html", 380)
    own = json.loads((run / "sites/north/report.json").read_text())
    row = page.locator("tr", has_text="Accuracy").inner_text().split()
    assert row == ["Accuracy", *(f"{own[side]['accuracy']:.3f}" for side in ("together", "alone"))]


def test_judges_page(browser, run, tmp_path):
    words = "--report", tmp_path / "verdict.html", "--commitment", run / "commitment.txt"
    cli_json("verify", copy_of(run), "--key", key_of(run), *words)
    text = opened(browser, tmp_path / "verdict.html", 380).inner_text("body")
    assert hashlib.sha256(copy_of(run).read_bytes()).hexdigest() in text
    assert (run / "commitment.txt").read_text().strip() in text
    for phrase in ("carries the mark", "meets the standard", "matches the commitment", "Rules for"):
        assert phrase in text
    assert silomark.load_key(key_of(run)).seed("mark").hex() not in text


def test_pages_for_a_release(browser, audit_of_run, compared):
    page = opened(browser, compared / "compare.html", 380)
    assert "use additive" in page.inner_text("#verdict") and page.locator("figure svg").count() == 5
    page.goto((audit_of_run / "audit.html").as_uri())
    assert json.loads((audit_of_run / "audit.json").read_text())["verdict"] in page.inner_text(
        "#verdict"
    )
    assert page.evaluate("document.documentElement.scrollWidth") <= 380


def test_stress_page(browser, stressed):
    page = opened(browser, stressed / "stress.html", 380)
    attacks = json.loads((stressed / "stress.json").read_text())["attacks"]
    assert page.locator("tbody tr").count() == len(attacks)
    assert page.locator("figure svg").count() == 2
