import os
import re
import shutil
import subprocess
import sys
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest

from looptrain.cli import main
from tests.reporting.runs import crash_and_resume, evaluate, open_reporter, step_line

MARKUP = '</div></svg><script>document.title="ran"</script><img src=x onerror="alert(1)">{{ 7*7 }}'


class Page(HTMLParser):
    """The tags, the attributes' names, and the text of each section."""

    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text, self.section = [], set(), {}, "top"
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= set(dict(attributes))
        if tag == "section":
            self.section = dict(attributes)["id"]

    def handle_data(self, data):
        self.text[self.section] = self.text.get(self.section, "") + " ".join(data.split()) + " "


def report(*folders, out):
    assert main(["report", *map(str, folders), "--out", str(out)]) == 0
    return Page(out.read_text(encoding="utf-8"))


def plotted(file, title):
    """Each line of a chart as (step, value) pairs, read off its labelled axes as a person would."""
    drawings = map(ElementTree.fromstring, re.findall("<svg.*?</svg>", file.read_text("utf-8"), re.DOTALL))
    [svg] = [each for each in drawings if each.get("aria-label").startswith(title)]

    def axis(anchor, coordinate):
        labels = svg.findall(f"text[@text-anchor='{anchor}']")
        values = [float(label.text.replace(",", "").rstrip("%")) for label in labels]
        return np.poly1d(np.polyfit([float(label.get(coordinate)) for label in labels], values, 1))

    step, value = axis("middle", "x"), axis("end", "y")
    lines = ([point.split(",") for point in line.get("points").split()] for line in svg.iter("polyline"))
    return [np.array([(step(float(x)), value(float(y))) for x, y in line]) for line in lines]


def test_the_curves_show_the_logged_values(tmp_path):
    report(crash_and_resume(tmp_path).path, out=tmp_path / "page.html")
    trained, held_out = plotted(tmp_path / "page.html", "Loss")
    losses = [(1, 1), (2, 1 / 2), (3, 1 / 3), (4, 1 / 4), (5, 0.5), (6, 0.25)]
    np.testing.assert_allclose(trained, losses, atol=0.005)
    np.testing.assert_allclose(held_out, [(0, 3), (3, 1), (6, 2)], atol=0.005)
    [percent] = plotted(tmp_path / "page.html", "Exact match")
    np.testing.assert_allclose(percent, [(0, 25), (3, 25), (6, 25)], atol=0.05)


def test_a_long_run_is_drawn_as_the_means_of_neighbouring_steps(tmp_path):
    reporter = open_reporter(tmp_path, total_steps=480)
    for step in range(1, 481):
        reporter.step(step_line(step, loss=step / 100 + step % 2))
    report(tmp_path, out=tmp_path / "page.html")
    [line] = plotted(tmp_path / "page.html", "Loss")
    steps = np.arange(2, 481, 2)
    np.testing.assert_allclose(line[:, 0], steps, atol=0.2)
    np.testing.assert_allclose(line[:, 1], (steps - 0.5) / 100 + 0.5, atol=0.005)


def test_one_run(tmp_path):
    folder = crash_and_resume(tmp_path / "run")
    page = report(folder.path, out=tmp_path / "new/page.html")
    assert re.search(r"Held-out loss +2 +from 3 at step 0.*25\.0%", page.text["results"])
    assert re.search("reference.*answer 0.*answer 6", page.text["generations"])
    assert all(part in page.text["data"] for part in ("no target", "CONFIDENTIAL example", "row 7"))
    assert all(part in page.text["settings"] for part in ("this CPU has no bf16", "train.seed"))
    assert page.tags.count("svg") == 6

    folder.summary_file.record_final(3, {})  # as when patience kept the best weights
    page = report(folder.path, out=tmp_path / "page.html")
    assert re.search("Held-out loss +1 ", page.text["results"]) and "answer 3" in page.text["generations"]


def test_an_old_grpo_run_shows_its_reward_and_not_the_negative_that_it_logged_as_a_loss(tmp_path):
    reporter = open_reporter(tmp_path)
    for step, reward in enumerate([0.25, 0.75]):
        reporter.evaluation({"step": step, "eval/loss": -reward, "eval/reward": reward}, [], [])
    page = report(tmp_path, out=tmp_path / "page.html")
    assert page.text["results"].split()[:2] == ["Reward", "0.75"] and "-0.75" not in page.text["results"]
    assert "Reward: training" in page.text["curves"] and "Loss" not in page.text["curves"]


def test_only_an_answer_that_was_cut_is_marked(tmp_path):
    reporter = open_reporter(tmp_path)
    for step, answer in enumerate(["on and on", "done"]):
        sample = {"prompt": "p", "reference": "r", "answer": answer, "cut": not step}
        reporter.evaluation({"step": step, "eval/loss": 1.0}, [sample], [])
    text = report(tmp_path, out=tmp_path / "page.html").text["generations"]
    assert re.search("on and on +cut at the token limit.*done", text) and text.count("cut at") == 1


def test_runs_are_overlaid_with_only_the_settings_that_differ(tmp_path):
    first = crash_and_resume(tmp_path / "a/run")
    second = crash_and_resume(tmp_path / "b/run", **{"train.seed": 7, "train.max_steps": 6})
    page = report(first.path, second.path, out=tmp_path / "page.html")
    assert page.text["differences"].split()[3:] == [
        *(str(first.path), str(second.path)),
        *("train.seed", "42", "7", "train.max_steps", "unset", "6"),
    ]
    assert page.tags.count("svg") == 6 and page.text["generations"].count("answer 6") == 2


@pytest.mark.parametrize("steps", [0, 1, 5000])
def test_an_unfinished_run_without_evaluation_stays_a_small_page(tmp_path, steps):
    reporter = open_reporter(tmp_path, total_steps=9000)
    for step in range(1, steps + 1):
        reporter.step(step_line(step) | {"train/lr": 0.0} | ({"train/loss": None} if step == 7 else {}))
    page = report(tmp_path, out=tmp_path / "page.html")
    assert f"at step {steps:,} of 9,000" in page.text["top"] and "no evaluation" in page.text["results"]
    assert (tmp_path / "page.html").stat().st_size < 50_000
    assert "None." in report(tmp_path, tmp_path, out=tmp_path / "page.html").text["differences"]


def test_bad_arguments(tmp_path, capsys):
    assert main(["report", str(tmp_path)]) == 2
    assert "is not a looptrain run" in capsys.readouterr().err
    folder = crash_and_resume(tmp_path)
    before = folder.metrics.read_bytes()
    assert main(["report", str(tmp_path), "--out", str(folder.metrics)]) == 2
    assert folder.metrics.read_bytes() == before


def test_it_needs_no_torch(tmp_path):
    crash_and_resume(tmp_path)
    code = "import sys, looptrain.cli; looptrain.cli.main(); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code, "report", tmp_path], check=True)
    assert (tmp_path / "report.html").exists()


@pytest.mark.slow
def test_markup_in_the_data_stays_text_in_a_browser(tmp_path):
    browser = shutil.which("chromium") or shutil.which("google-chrome") or pytest.skip("needs Chromium")
    reporter = open_reporter(tmp_path, **{"data.system": MARKUP, "model.name": MARKUP})
    for step in (0, 1):
        evaluate(reporter, step, 1.0, text=MARKUP + "\ud800")
    reporter.evaluation({"step": 1, "eval/loss": 1.0, f"eval/loss/{MARKUP}": 1.0}, [], [])
    evaluate(reporter, 2, 1.0, text=MARKUP + "\ud800")
    assert main(["report", str(tmp_path)]) == 0
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
    flags += ["--disable-background-networking", "--disable-component-update"]
    flags += ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    command = [browser, *flags, f"--user-data-dir={tmp_path / 'profile'}", "--dump-dom"]
    shown = subprocess.run(
        [*command, (tmp_path / "report.html").as_uri()], capture_output=True, check=True, timeout=120
    )
    page = Page(shown.stdout.decode())
    assert not {"script", "img", "link"} & set(page.tags)
    assert not {"src", "href", "onerror"} & page.attributes
    assert all(MARKUP in page.text[name] for name in ("top", "curves", "generations", "data", "settings"))
