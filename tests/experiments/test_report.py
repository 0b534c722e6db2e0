import io
import shutil
import subprocess
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import matplotlib
import numpy as np
import pytest
from matplotlib import pyplot

import occupax as ox
from occupax.results.result import ConstraintReport
from tests.support.policies import POLICY_FACTORIES
from tests.support.problems import MACHINE_CSV, make_lake_problem, make_machine_problem

MARKUP = "<script>f(1)</script>"
MATHTEXT = r"$\nothing^$ 壊"


class ParsedPage(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags = []
        self.texts = []
        self.links = []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name.endswith(("src", "href"))]

    def handle_data(self, data):
        self.texts.append(data.strip())


@pytest.fixture(autouse=True)
def _use_headless_backend():
    matplotlib.use("agg")
    yield
    pyplot.close("all")


@pytest.fixture
def report_with_markup_labels(command):
    """The page of a learned run whose labels look like markup and like TeX."""
    Path("m.csv").write_text(
        MACHINE_CSV.replace("worn", MARKUP).replace("repair", MATHTEXT), "utf-8"
    )
    problem = ("m.csv", "--start", "new", "--discount", 0.9, "--constraint", "mean(spend) <= 3")
    command("learn", *problem, "--algorithm", "count-plan", "--episodes", 40, "--out", "<i>run")
    return Path(command("report", "<i>run")["file"])


def test_report_is_self_contained_and_escapes_labels(report_with_markup_labels, command):
    page = ParsedPage(report_with_markup_labels.read_text("utf-8"))
    solution = ox.solve(make_machine_problem(constraints=[ox.Mean("spend") <= 3]))
    expected = {
        MARKUP,
        MATHTEXT,
        f"optimum {solution.value:.5g}",
        "mean(spend) <= 3",
        "Shadow price",
    }
    assert expected <= set(page.texts)
    assert page.tags.count("svg") == 4
    assert not {"script", "i", "link"} & set(page.tags)
    assert all(link.startswith(("#", "data:")) for link in page.links)

    Path("m.csv").write_text(
        MACHINE_CSV.replace("worn", MARKUP).replace("repair", MATHTEXT).replace("10", "20"), "utf-8"
    )
    command("report", "<i>run", "--overwrite")
    assert "files have changed" in report_with_markup_labels.read_text("utf-8")
    report_with_markup_labels.write_text("my own page")
    assert "--overwrite" in command("report", "<i>run", fails=2)


@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")
def test_report_labels_stay_text_in_chromium(report_with_markup_labels, tmp_path):
    flags = """--headless --no-sandbox --disable-gpu --disable-quic --no-first-run --disable-sync
        --disable-background-networking --disable-component-update --dump-dom"""
    arguments = ["chromium", *flags.split(), f"--user-data-dir={tmp_path}/profile"]
    process = subprocess.run(
        [*arguments, report_with_markup_labels.absolute().as_uri()], capture_output=True, check=True
    )
    page = ParsedPage(process.stdout.decode())
    assert {MARKUP, MATHTEXT} <= set(page.texts)
    assert "script" not in page.tags
    assert page.tags.count("svg") == 4


def test_result_plot_draws_the_results_data():
    result = ox.learn(make_lake_problem(), "nvrpg", episodes=80)
    solution = ox.solve(make_lake_problem())
    learning, occupancy, policy = result.plot(optimum=solution).axes
    np.testing.assert_array_equal(learning.lines[0].get_ydata(), result.history["value"])
    assert learning.lines[-1].get_ydata()[0] == solution.value
    distribution = result.occupancy.sum(axis=1).reshape(4, 4) / 10
    np.testing.assert_allclose(occupancy.collections[0].get_array(), distribution)
    widths = [np.ptp(bar.vertices[:, 0]) for bar in policy.collections[0].get_paths()]
    holes_and_goal = (5, 7, 11, 12, 15)
    rows = [[1] if i in holes_and_goal else row for i, row in enumerate(result.policy.table())]
    np.testing.assert_allclose(np.divide(widths, 0.86), np.concatenate(rows))
    with pytest.raises(ox.InputError, match="Available: occupancy, policy"):
        solution.plot("learning")

    ox.report([result, solution], "both.html")
    assert f"optimum {solution.value:.5g}" in ParsedPage(Path("both.html").read_text("utf-8")).texts


@pytest.mark.parametrize("name", POLICY_FACTORIES)
def test_result_plot_supports_every_architecture(name):
    policy = POLICY_FACTORIES[name]()[0]
    shape = policy.spec.env_spaces.table_shape
    figure = ox.Result(policy, name, occupancy=shape and np.ones(shape)).plot("policy")
    figure.savefig(io.BytesIO(), format="svg")
    assert figure.axes[0].images or figure.axes[0].collections


def test_notebook_html_shows_the_summary_and_plots():
    result = replace(ox.solve(make_machine_problem()), notes=(MARKUP,))
    page = ParsedPage(result._repr_html_())
    assert {MARKUP, result.problem} <= set(page.texts)
    assert page.tags.count("img") == 2
    assert "script" not in page.tags


@pytest.mark.parametrize("horizon", [None, 3])
def test_report_and_table_show_a_terminal_state_as_terminal(horizon):
    rows = [("open", action, "closed", 1, reward, True) for reward, action in enumerate("abc")]
    model = ox.TabularMDP.from_rows(rows, start="open", columns=("reward", "terminated"))
    ox.solve(ox.Problem(model, discount=0.9, horizon=horizon)).save("run")
    result = ox.load("run")
    axes = result.plot("policy").axes[0]
    assert axes.get_legend().get_texts()[-1].get_text() == " terminal state"
    terminal_color = axes.get_legend().get_patches()[-1].get_facecolor()
    if axes.images:
        np.testing.assert_allclose(axes.images[0].get_array()[1], [terminal_color] * horizon)
    else:
        assert len(axes.collections[0].get_paths()) == 2
        np.testing.assert_allclose(axes.collections[0].get_facecolors()[1], terminal_color)
    result.export("policy.csv")
    assert "open,c,1.0" in Path("policy.csv").read_text()
    assert "closed" not in Path("policy.csv").read_text()


def test_report_draws_no_optimum_from_a_large_relative_gap():
    result = replace(
        ox.evaluate(make_machine_problem(), "uniform"), value=1e-6, gap=5e-6, status="time limit"
    )
    ox.report([result, replace(result, gap=None)], "report.html")
    assert "Below the optimum" not in ParsedPage(Path("report.html").read_text("utf-8")).texts


def test_report_escapes_markup_in_every_text_field():
    constraint = ConstraintReport(MARKUP, limit=1.0, at_most=True, use=2.0)
    result = replace(
        ox.evaluate(make_machine_problem(), "uniform"),
        problem=f"{MARKUP} ({MARKUP})",
        method=MARKUP,
        status=MARKUP,
        settings={MARKUP: MARKUP},
        notes=(MARKUP, "{{ 6 * 7 }}"),
        constraints=(constraint,),
    )
    ox.report([result, result], "report.html")
    page = ParsedPage(Path("report.html").read_text("utf-8"))
    assert "script" not in page.tags
    assert {MARKUP, "{{ 6 * 7 }}", "All runs", "not met", "0 of 1"} <= set(page.texts)
