"""The file, and that nothing overspends it."""

import copy
import json
import math
import multiprocessing
import os
import pickle
import signal
from pathlib import Path

import numpy as np
import pytest
from dp_accounting import GaussianDpEvent
from dp_accounting.dp_event import RandomizedResponseDpEvent
from dp_accounting.privacy_accountant import NeighboringRelation
from dp_accounting.rdp import RdpAccountant
from markdown_it import MarkdownIt
from torchmetrics import Accuracy

from lightning_persample import PrivacyBudget, PrivacyError, plan_privacy
from lightning_persample.privacy.study import _sums
from tests.study.oracles import epsilon_of

X = np.linspace(0, 1, 50)


def spend(budget, share, **options):
    return budget.mean(X, bounds=(0, 1), share=share, **options)


@pytest.mark.parametrize(("epsilon", "delta"), [(0.1, 1e-5), (3, 1e-5), (8, 1e-9), (50, 1e-3)])
def test_a_spent_budget_has_its_epsilon_by_dp_accounting(new_budget, epsilon, delta):
    budget = new_budget(epsilon=epsilon, delta=delta)
    spend(budget, 0.1)
    budget.std(X, bounds=(0, 1), share=0.2)
    budget.quantiles(X, 0.5, bounds=(0, 1), share=0.3)
    budget.counts(X > 0.5, share=0.15)
    budget.evaluate(Accuracy("binary"), X, X > 0.5, share=0.25)
    releases = budget.report().releases
    found = epsilon_of([GaussianDpEvent(release.details["noise_multiplier"]) for release in releases], budget)
    assert epsilon * (1 - 1e-6) < found <= epsilon and budget.remaining == 0
    assert 0 < sum(release.delta for release in releases) <= delta / 10


def test_an_outside_release_costs_as_randomized_response_does(new_budget):
    budget = new_budget()
    budget.record("a table", epsilon=0.4, delta=6e-7)
    share, order = 1 - budget.remaining, budget.report().order
    spend(budget, budget.remaining)
    coin = RdpAccountant([order], NeighboringRelation.REPLACE_ONE)
    coin.compose(RandomizedResponseDpEvent(2 / (1 + math.exp(0.4)), 2))
    rest = order / 2 / budget.report().releases[1].details["noise_multiplier"] ** 2
    assert coin.rdp[0] / (coin.rdp[0] + rest) == pytest.approx(share)


def test_the_reserve_of_delta_has_a_cap_too(new_budget):
    budget = new_budget()
    budget.record("a table", epsilon=0.1, delta=1e-6)
    with pytest.raises(PrivacyError, match="needs a delta"):
        budget.record("another", epsilon=0.1, delta=1e-8)
    with pytest.raises(PrivacyError, match="Give categories"):
        budget.counts([1, 2], share=0.1)
    assert len(budget.report().releases) == 1


def test_a_release_that_does_not_fit_is_refused_before_its_data_is_read(new_budget):
    class Untouchable:
        def __getattr__(self, name):
            pytest.fail("The data was read.")

    budget = new_budget()
    spend(budget, 0.75)
    with pytest.raises(PrivacyError, match=r"only 0\.25 of the budget"):
        budget.mean(Untouchable(), bounds=(0, 1), share=0.26)
    assert budget.remaining == 0.25


def test_shares_that_add_up_to_one_all_fit_and_nothing_after_them(new_budget):
    budget = new_budget()
    for _ in range(10):
        spend(budget, 0.1)
    with pytest.raises(PrivacyError, match="nothing more"):
        spend(budget, 1e-9)


@pytest.mark.parametrize("share", [0, -0.1, 1.5, math.nan, "0.1", None, True])
def test_a_bad_share_is_refused(new_budget, share):
    with pytest.raises(ValueError, match="share must be"):
        spend(new_budget(), share)


def test_bad_input_spends_nothing_but_a_failed_release_stays_spent(new_budget, monkeypatch):
    budget = new_budget()
    with pytest.raises(ValueError, match="bounds must be"):
        budget.mean(X, bounds=(1, 0), share=0.5)
    assert budget.remaining == 1
    monkeypatch.setattr(_sums, "add_noise", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        spend(budget, 0.5)
    assert budget.remaining == 0.5


def test_one_budget_is_about_one_unit(new_budget):
    with pytest.raises(PrivacyError, match="needs group_by"):
        spend(new_budget(unit="patient"), 0.1)
    with pytest.raises(PrivacyError, match="cannot have group_by"):
        spend(new_budget(), 0.1, group_by=range(50))


@pytest.mark.parametrize("change", [{"epsilon": 4}, {"delta": 1e-6}, {"unit": "patient"}, {"plan": 1}])
def test_the_terms_never_change(new_budget, change):
    path = new_budget().path
    if "plan" in change:
        change = {
            "plan": plan_privacy(dataset_size=10**5, expected_batch_size=64, epochs=1, delta=1e-5, noise_multiplier=2)
        }
    with pytest.raises(PrivacyError, match="terms never change"):
        PrivacyBudget(path, **{"epsilon": 3, "delta": 1e-5, **change})


def test_copies_links_and_other_folders_lead_to_the_same_account(new_budget, monkeypatch):
    budget = new_budget()
    Path("elsewhere").mkdir()
    Path("elsewhere/link.json").symlink_to(budget.path)
    monkeypatch.chdir("elsewhere")
    others = (
        copy.deepcopy(budget),
        pickle.loads(pickle.dumps(budget)),
        PrivacyBudget("link.json", epsilon=3, delta=1e-5),
    )
    for other in (*others, PrivacyBudget.open(budget.path)):
        spend(other, 0.25)
    assert budget.remaining == 0 and Path("link.json").is_symlink()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text.replace('"share": 0.5', '"share": 0.1'), "checksum"),
        (lambda text: text[:100], "damaged"),
        (lambda text: "", "damaged"),
        (lambda text: "[]", "not a budget file"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "version 2"),
    ],
)
def test_a_damaged_file_is_refused_and_left_alone(new_budget, damage, message):
    budget = new_budget()
    spend(budget, 0.5)
    budget.path.write_text(damaged := damage(budget.path.read_text()))
    for use in lambda: spend(budget, 0.1), lambda: PrivacyBudget(budget.path, epsilon=3, delta=1e-5):
        with pytest.raises(PrivacyError, match=message):
            use()
    assert budget.path.read_text() == damaged


def test_a_file_that_was_deleted_or_replaced_is_refused(new_budget):
    budget = new_budget()
    budget.path.unlink()
    with pytest.raises(PrivacyError, match="no budget file"):
        spend(budget, 0.1)
    PrivacyBudget(budget.path, epsilon=3, delta=1e-5)
    with pytest.raises(PrivacyError, match="replaced"):
        spend(budget, 0.1)


def test_the_file_holds_nothing_of_the_data(new_budget):
    budget = new_budget(unit="patient")
    budget.counts(["secret"] * 4321, share=0.5, group_by=[f"person{n}" for n in range(4321)])
    (release,) = json.loads(budget.path.read_text())["releases"]
    assert release["details"].keys() == {"columns", "noise_multiplier"} and "secret" not in budget.path.read_text()


def _race(barrier):
    barrier.wait()
    budget = PrivacyBudget("study.json", epsilon=3, delta=1e-5)
    for _ in range(10):
        try:
            spend(budget, 0.04)
        except PrivacyError:
            continue
        with open("released", "ab") as file:
            file.write(b".")


def test_processes_that_race_get_exactly_the_budget():
    context = multiprocessing.get_context("fork")
    barrier = context.Barrier(4)
    processes = [context.Process(target=_race, args=(barrier,)) for _ in range(4)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0] * 4
    assert len(Path("released").read_bytes()) == len(PrivacyBudget.open("study.json").report().releases) == 25


@pytest.mark.parametrize(("owner", "name", "left"), [(os, "fsync", 1), (os, "replace", 1), (_sums, "add_noise", 0.5)])
def test_a_kill_leaves_the_file_whole_and_unlocked_and_no_release_unpaid(new_budget, owner, name, left):
    def killed():
        setattr(owner, name, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
        spend(budget, 0.5)

    budget = new_budget()
    process = multiprocessing.get_context("fork").Process(target=killed)
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL and budget.remaining == left
    spend(budget, left)


def test_the_page_lists_each_release_and_the_total_and_names_stay_text(new_budget):
    name = "<img src=x> | **a** [b](http://c.d)\n# e"
    budget = new_budget(unit="<b>patient</b>")
    spend(budget, 0.02, name=name, group_by=range(50))
    budget.record("census table", epsilon=0.5)
    report = budget.report()
    html = MarkdownIt("commonmark").enable("table").render(report.markdown())
    assert not any(tag in html for tag in ("<img", "<a ", "<b>", "<strong>a", "<h1>e"))
    assert "<td>&lt;img src=x&gt; | **a** [b](http://c.d) # e</td>" in html and "<td>2%</td>" in html
    assert f"<td>{report.releases[0].date}</td>" in html and "<td>census table</td>" in html
    assert f"<td><strong>{100 * report.spent:.4g}%</strong></td>" in html and "epsilon = 3<" in html
    assert "census table" in str(report) and report.spent + report.remaining == pytest.approx(1)
