import json
import math

import pytest
from matplotlib.image import imread

from lightning_persample.tracking._history import HistoryLogger, read_history
from lightning_persample.tracking._keys import NormStatistics
from lightning_persample.tracking._plots import plot_run, plot_sweep


def panels(figure):
    return {axes.get_title("left"): axes for axes in figure.axes if axes.get_title("left")}


def write_run(folder, steps, counts=(3, 40, 25, 2), prefix="", epsilon=1.0):
    logger = HistoryLogger(folder)
    for step in steps:
        statistics = NormStatistics([0, 0.5, 1, 2, math.inf], counts, {0.5: 0.9}, 0.4)
        row = {"privacy/epsilon": epsilon * (step + 1) / 10, "privacy/max_grad_norm": 1.0, **statistics.row(prefix)}
        logger.log_metrics(row, step)
        logger.log_metrics({"val/accuracy": step / 100}, step)


@pytest.mark.slow
def test_report_shows_norms_with_the_bound_the_clipped_fraction_and_accuracy_against_epsilon(tmp_path, drawn):
    write_run(tmp_path, [9, 19, 29])
    path = plot_run(tmp_path)
    assert path == tmp_path / "report.png"
    assert imread(path).shape[1] == 2100
    norms, clipped, quality = panels(drawn[0]).values()
    assert {line.get_label(): set(line.get_ydata()) for line in norms.lines} == {"Median": {0.9}, "Clipping bound": {1}}
    assert len(norms.collections) == 3
    assert clipped.lines[0].get_xydata().tolist() == [[10, 0.4], [20, 0.4], [30, 0.4]]
    assert quality.lines[0].get_xydata().tolist() == [[1, 0.09], [2, 0.19], [3, 0.29]]


@pytest.mark.slow
def test_report_shows_the_training_curves_and_how_far_they_lag(tmp_path, drawn):
    write_run(tmp_path, [9, 19])
    for step in 9, 19:
        row = {"train/loss": 2.0 - step, "train/accuracy": 0.5, "privacy/window/train/loss": step + 1.0}
        HistoryLogger(tmp_path).log_metrics(row, step)
    plot_run(tmp_path)
    found = panels(drawn[0])
    assert list(found)[3:] == ["(d) Training loss (noisy mean of up to 20 steps)", "(e) Training accuracy"]
    assert list(found.values())[3].lines[0].get_xydata().tolist() == [[10, -7], [20, -17]]


@pytest.mark.slow
@pytest.mark.parametrize("steps", [[9], [9, 19, 29, 39, 49]], ids=["in every column", "in one column"])
def test_the_norms_of_a_rare_class_are_in_view(tmp_path, drawn, steps):
    logger, edges = HistoryLogger(tmp_path), [1e-4, 1e-3, 0.5, 1, 100, 200]
    for step in steps:
        counts = [1, 0, 96, 0, 3] if step == 9 else [0, 0, 100, 0, 0]
        logger.log_metrics(NormStatistics(edges, counts, {0.5: 0.7}).row(), step)
    plot_run(tmp_path)
    low, high = drawn[0].axes[0].get_ylim()
    assert 1e-5 < low <= 1e-4 and 200 <= high < 2000


@pytest.mark.slow
def test_exact_statistics_are_marked_not_private(tmp_path, drawn):
    write_run(tmp_path, [9], prefix="not_private/")
    plot_run(tmp_path)
    assert sum("not private" in title for title in panels(drawn[0])) == 2


@pytest.mark.slow
@pytest.mark.parametrize("counts", [(0, 0, 0, 0), (0, 0, 0, 5)])
def test_a_run_without_noise_or_signal_is_drawn_against_the_step(tmp_path, drawn, counts):
    write_run(tmp_path, [0], counts=counts, epsilon=math.inf)
    plot_run(tmp_path, title=r"cost $\nonsense$")
    assert panels(drawn[0])["(c) Quality"].get_xlabel() == "Step"


def test_nothing_to_draw_makes_no_file(tmp_path):
    assert plot_run(tmp_path) is None
    assert plot_sweep([{"epsilon": 1.0}], tmp_path / "sweep.png") is None
    assert not list(tmp_path.iterdir())


def test_history_survives_a_kill_and_a_resume(tmp_path):
    HistoryLogger(tmp_path).log_metrics({"loss": 5.0}, 1)
    HistoryLogger(tmp_path).log_metrics({"loss": 4.0}, 2)
    with (tmp_path / "history.jsonl").open("a") as file:
        file.write('\n{"version": 1, "st')
    HistoryLogger(tmp_path).log_metrics({"loss": 3.0}, 2)
    assert read_history(tmp_path) == {"loss": {1: 5.0, 2: 3.0}}
    HistoryLogger(tmp_path).log_metrics({"loss": math.inf}, 3)
    lines = (tmp_path / "history.jsonl").read_text().splitlines()
    assert [json.loads(line)["values"]["loss"] for line in lines] == [5.0, 4.0, 3.0, None]


def test_history_of_a_later_release_is_refused(tmp_path):
    (tmp_path / "history.jsonl").write_text('{"version": 2}')
    with pytest.raises(ValueError, match="version 2"):
        plot_run(tmp_path)


def test_sweep_joins_jobs_by_label_and_skips_failed_ones(tmp_path, drawn):
    jobs = [
        {"epsilon": 8.0, "val/accuracy": 0.9, "label": r"_lr=$\a$"},
        {"epsilon": 1.0, "val/accuracy": 0.5, "label": r"_lr=$\a$"},
        {"epsilon": 1.0, "val/accuracy": 0.7, "label": r"_lr=$\a$"},
        {"epsilon": 3.0},
        {"epsilon": None, "val/accuracy": 0.99},
    ]
    assert plot_sweep(jobs, tmp_path / "sweep.png", composed_epsilon=9.123).exists()
    ((title, axes),) = panels(drawn[0]).items()
    points, line, reference = axes.lines
    assert title.endswith("ε = 9.123")
    assert len(points.get_xdata()) == 3
    assert line.get_xydata().tolist() == [[1, 0.6], [8, 0.9]]
    assert set(reference.get_ydata()) == {0.99}
    assert [text.get_text() for text in drawn[0].legends[0].texts] == [r"_lr=\$\a\$", "not private"]


def test_a_random_search_is_one_cloud_of_points(tmp_path, drawn):
    plot_sweep([{"epsilon": 1 + job, "val/accuracy": 0.5, "label": f"lr={job}"} for job in range(20)], "sweep.png")
    assert [len(line.get_xdata()) for line in drawn[0].axes[0].lines] == [20]
