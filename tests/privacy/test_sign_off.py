"""The report after training: read back from files, at other deltas, and as a page."""

import argparse
import dataclasses
import html
import math
import re
from datetime import date
from pathlib import Path

import pytest
import torch
from dp_accounting import GaussianDpEvent, PoissonSampledDpEvent
from dp_accounting.pld import PLDAccountant
from dp_accounting.pld.privacy_loss_distribution import from_mixture_gaussian_mechanism
from markdown_it import MarkdownIt
from scipy.stats import binom, norm

from lightning_persample import PrivacyError, PrivacyReport
from tests.privacy.training import Module, fit, mlp, private, regression

RELEASED = Path(__file__).parents[1] / "released" / "e12a5f4"


def trained(steps=3, **settings):
    dp = private(**settings)
    fit(Module(mlp()), regression(40), dp, steps, batch_size=4).save_checkpoint("whole.ckpt")
    return dp


def with_entries(*entries):
    return dataclasses.replace(PrivacyReport.load(RELEASED / "run"), entries=entries)


@pytest.mark.parametrize("settings", [{}, {"clipping": "adaptive", "target_epsilon": 2, "delta": 1e-7}])
def test_a_checkpoint_gives_the_report_of_its_run(settings):
    dp = trained(**settings)
    assert PrivacyReport.load("whole.ckpt") == dp.report()
    other = PrivacyReport.load("whole.ckpt", delta=1e-9)
    assert other.delta == 1e-9 and other.epsilon == dp.report().epsilon_at(1e-9) > dp.epsilon


def test_the_hash_follows_the_weights():
    trained()
    checkpoint, hashes = torch.load("whole.ckpt", weights_only=True), []
    weights = checkpoint["state_dict"]
    for change in lambda w: w, lambda w: w.t().contiguous().t(), lambda w: w.nextafter(w + 1), lambda w: w.bfloat16():
        torch.save(checkpoint | {"state_dict": weights | {"net.0.weight": change(weights["net.0.weight"])}}, "a.ckpt")
        hashes.append(PrivacyReport.load("a.ckpt").weights_hash)
    assert hashes[0] == hashes[1] and len(set(hashes)) == 3 and re.fullmatch("[0-9a-f]{64}", hashes[0])


class Touches:
    def __reduce__(self):
        return Path.touch, (Path("touched"),)


def test_other_objects_in_a_checkpoint_are_neither_needed_nor_built():
    dp = trained()
    extras = {"hyper_parameters": argparse.Namespace(folder=Path("data"), sizes={1, 2}), "object": Touches()}
    torch.save(torch.load("whole.ckpt", weights_only=True) | extras, "extra.ckpt")
    assert PrivacyReport.load("extra.ckpt") == dp.report() and not Path("touched").exists()


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has dropped TorchScript")
def test_a_torchscript_program_is_not_loaded():
    torch.jit.trace(mlp(), torch.zeros(1, 5)).save("program.pt")
    with pytest.raises(PrivacyError, match="not a checkpoint: it is a TorchScript program"):
        PrivacyReport.load("program.pt")


def test_files_that_hold_no_report_are_refused_by_name():
    state = trained().state_dict()
    Path("cut.ckpt").write_bytes(Path("whole.ckpt").read_bytes()[:999])
    Path("empty.ckpt").touch()
    Path("run").mkdir()
    Path("run/summary.json").write_text("[1")
    torch.save(mlp().state_dict(), "plain.ckpt")
    torch.save({"one": state, "two": state}, "two.ckpt")
    torch.save({"privacy": state | {"delta": 7}}, "bad.ckpt")
    cases = {"cut.ckpt": "is damaged", "empty.ckpt": "is damaged", "plain.ckpt": "no privacy ledger"}
    for name, words in (cases | {"two.ckpt": "2 privacy ledgers", "bad.ckpt": "delta must", "run": "damaged"}).items():
        with pytest.raises(PrivacyError, match=f"{name}.*{words}"):
            PrivacyReport.load(name)


def test_what_the_first_release_stored_gives_a_report_that_asks_for_the_rest():
    with pytest.raises(PrivacyError, match=r"did not store delta.*delta=1e-5"):
        PrivacyReport.load(RELEASED / "flat.ckpt")
    report = PrivacyReport.load(RELEASED / "flat.ckpt", delta=1e-5)
    assert (report.steps, report.isolation, report.max_grad_norm, report.seeded) == (4, "checked", None, True)
    assert "take it from the run's settings" in report.markdown() and "not stored" in str(report)
    finished, killed = PrivacyReport.load(RELEASED / "run"), PrivacyReport.load(RELEASED / "killed")
    assert finished.epsilon == pytest.approx(2.9999710130511827, rel=1e-8)
    assert (finished.dataset_size, finished.max_grad_norm, finished.clipping) == (1437, 1, "flat")
    assert killed.dataset_size == 1437 and killed.steps >= 6 and "Privacy report" in killed.markdown()


@pytest.mark.slow
def test_a_group_gets_the_mixture_of_gaussians():
    report = with_entries((0.02, 2.0, 200))
    mixture = from_mixture_gaussian_mechanism(
        2.0, range(4), binom.pmf(range(4), 3, 0.02), value_discretization_interval=0.005
    )
    assert report.epsilon_at(1e-5, group_size=3) == pytest.approx(
        mixture.self_compose(200).get_epsilon_for_delta(1e-5), rel=0.01
    )
    assert report.epsilon_at(1e-5) < report.epsilon_at(1e-5, group_size=3) < report.epsilon_at(1e-20, group_size=3)
    assert report.epsilon_at(1e-5, group_size=10_000) < math.inf
    one = PLDAccountant().compose(PoissonSampledDpEvent(0.02, GaussianDpEvent(2.0)), 200)
    assert report.epsilon_at(1e-7) == pytest.approx(one.get_epsilon(1e-7), rel=0.005)


@pytest.mark.parametrize("delta", [1e-5, 1e-20])
def test_without_sampling_a_group_divides_the_noise(delta):
    found = with_entries((1.0, 8.0, 5)).epsilon_at(delta, group_size=4)
    assert found == pytest.approx(with_entries((1.0, 2.0, 5)).epsilon_at(delta), rel=0.002)


@pytest.mark.parametrize("size", [0, 1.5, True, 10_001])
def test_a_bad_group_size_is_refused(size):
    with pytest.raises(ValueError, match="group_size must be a whole number from 1 to 10000"):
        with_entries().epsilon_at(1e-5, group_size=size)


@pytest.mark.parametrize("noise", [0.6, 2.0, 30.0])
def test_the_attack_rates_are_those_of_the_best_test_between_two_gaussians(noise):
    page = with_entries((1.0, 2 * noise, 4)).markdown()
    rows = re.findall(r"^\| ([\d.]+)% \| ([\d.]+)% \|$", page, re.MULTILINE)
    assert [false for false, _ in rows] == ["0.1", "1", "10"]
    for false, true in rows:
        best = 100 * norm.cdf(norm.ppf(float(false) / 100) + 1 / noise)
        assert best <= float(true) <= 1.02 * best


def test_the_page_has_what_a_signer_needs():
    trained()
    report = PrivacyReport.load("whole.ckpt")
    page = report.markdown()
    assert report.epsilon <= float(re.search(r"epsilon = ([\d.]+)", page)[1]) <= 1.01 * report.epsilon
    facts = ["delta = 1e-05", "**one item**", "| 1 to 3 | 0.1 | 1 | flat | 1 |", f"**{report.isolation}**", "- [ ] "]
    facts += [f"torch {torch.__version__}", date.today().isoformat(), report.weights_hash, *report.not_covered]
    assert [fact for fact in facts if fact not in page] == [] and "Warnings" not in page
    assert "Do not sign" in dataclasses.replace(report, unverified_steps=2).markdown()
    assert "no privacy guarantee" in trained(noise_multiplier=0).report().markdown()
    assert "No private training step" in private().report().markdown()


@pytest.mark.parametrize(
    "text",
    [
        "<script>x</script> &amp; <b>",
        "a** | b |\n\n# title\n- [x] done",
        "![i](image.png) [l](page) `code` ~~gone~~ \\",
        "_a_ __b__ *c*",
        "\x1b[2Jname",
    ],
)
def test_a_users_text_stays_text(text):
    def render(text):
        fields = {"unit": text, "raw_logs": (text,), "raw_state": (text,), "versions": (text,), "weights_hash": text}
        report = dataclasses.replace(PrivacyReport.load(RELEASED / "run"), **fields)
        assert str(report).isprintable()
        return MarkdownIt().enable(["table", "strikethrough"]).render(report.markdown())

    shown = html.escape(" ".join(text.replace("\x1b", " ").split()), quote=False)
    assert render(text) == render("plain words").replace("plain words", shown)
