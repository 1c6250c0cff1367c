"""``lightning-persample plan``, ``budget`` and ``report``, which need no model."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from lightning_persample.privacy._errors import PrivacyError
from lightning_persample.privacy.accounting._entry import most_bands
from lightning_persample.privacy.accounting._ledger import Ledger
from lightning_persample.privacy.accounting._planning import PrivacyPlan, plan_privacy
from lightning_persample.privacy.bands._choice import errors_by_bands
from lightning_persample.privacy.reporting._paragraph import rounded_up
from lightning_persample.privacy.study._budget import PrivacyBudget

from ._errors import ConfigError
from ._pages import page_of

_PLAN_USAGE = """\
usage: lightning-persample plan dataset_size=N expected_batch_size=B delta=D
           (epochs=E | steps=S) (target_epsilon=T | noise_multiplier=M) [bands=K]

Prints the noise that a target epsilon needs, or the epsilon that a multiplier gives, and the same for other batch
sizes. Then it shows what correlated noise would gain. For example:

  lightning-persample plan dataset_size=60000 expected_batch_size=512 delta=1e-5 epochs=20 target_epsilon=3"""
_REPORT_USAGE = """\
usage: lightning-persample report PATH [delta=D]

Prints the page to sign, in Markdown, for a checkpoint, a run's or a sweep's folder, or a budget's file. delta= replaces
the stored delta."""
_BUDGET_USAGE = """\
usage: lightning-persample budget PATH epsilon=E delta=D [unit=WORD]

Makes the file of a study's budget, or opens it if it has these terms, and prints what has been spent. A run draws on
it with privacy.budget=PATH privacy.share=S."""
_REQUIRED = ("dataset_size", "expected_batch_size", "delta")
_OPTIONAL = ("epochs", "steps", "target_epsilon", "noise_multiplier", "bands")
_BATCH_FACTORS = (0.25, 0.5, 1, 2, 4)
_ROW = "{:>12} {:>10} {:>17} {:>9} {:>18}"


def run(name: str, arguments: Sequence[str]) -> None:
    """Run one of `COMMANDS`. A mistake in the arguments raises `ConfigError` or `PrivacyError`."""
    command, usage = COMMANDS[name]
    if {"-h", "--help"} & set(arguments):
        print(usage)
        return
    try:
        command(arguments)
    except ValueError as error:
        raise ConfigError(f"{error}\n\n{usage}") from error
    except OSError as error:
        raise ConfigError(str(error)) from error


def _plan(arguments: Sequence[str]) -> None:
    settings = _numbers(arguments, (*_REQUIRED, *_OPTIONAL))
    if missing := [name for name in _REQUIRED if name not in settings]:
        raise ValueError(f"plan needs {' and '.join(missing)}.")
    plan, chosen, delta = plan_privacy(**settings), settings["expected_batch_size"], settings["delta"]
    size, bands = settings["dataset_size"], int(settings.get("bands", 1))
    banded = f" and {bands} bands" if bands > 1 else ""
    print(
        f"{plan.steps} steps at sample rate {plan.sample_rate:.4g} with noise multiplier {plan.noise_multiplier:.4g}"
        f"{banded} spend epsilon {rounded_up(plan.epsilon)} at delta {delta:g}."
    )
    if delta * size >= 1:
        print("Delta is not below one over the dataset's size, so it allows whole items to be revealed.")
    print("", _ROW.format("batch size", "steps", "noise multiplier", "epsilon", "noise on the mean"), sep="\n")
    for batch in sorted({min(chosen if k == 1 else max(round(k * chosen), 1), size) for k in _BATCH_FACTORS}):
        own = batch == min(chosen, size)
        try:
            row = _row(batch, plan if own else plan_privacy(**settings | {"expected_batch_size": batch}))
        except PrivacyError:
            why = "too many bands" if bands > most_bands(batch / size) else "none is enough"
            row = _ROW.format(f"{batch:.10g}", "", why, "", "")
        print(row + ("  <- yours" if own else ""), flush=True)
    print("\nThe last column is the noise's deviation on each value of the mean gradient, in units of max_grad_norm.")
    if bands > 1:
        print("That is before it is correlated, which makes each step's noise larger and its running sum smaller.")
    _print_bands(plan, delta)


def _print_bands(plan: PrivacyPlan, delta: float) -> None:
    errors = errors_by_bands(Ledger(), plan.epsilon, delta, plan.sample_rate, plan.steps)
    if not math.isfinite(errors.get(1, math.inf)):
        return
    print("", f"{'bands':>12} {'error':>10}", sep="\n")
    for bands, error in errors.items():
        print(f"{bands:>12} {math.sqrt(error / errors[1]):>10.2f}")
    print(
        "\nThe error is the deviation of the noise's running sum, at this batch size and epsilon, over that of 1 band."
        "\nb bands keep b - 1 vectors as large as the trainable parameters."
    )


def _row(batch: float, plan: PrivacyPlan) -> str:
    noise = plan.noise_multiplier
    return _ROW.format(f"{batch:.10g}", plan.steps, f"{noise:.4g}", rounded_up(plan.epsilon), f"{noise / batch:.3g}")


def _report(arguments: Sequence[str]) -> None:
    if not arguments:
        raise ValueError("report needs the path of a checkpoint, a run's or a sweep's folder, or a budget.")
    print(page_of(Path(arguments[0]), **_numbers(arguments[1:], ("delta",))), end="")


def _budget(arguments: Sequence[str]) -> None:
    units = [argument for argument in arguments[1:] if argument.startswith("unit=")]
    terms = _numbers([argument for argument in arguments[1:] if argument not in units], ("epsilon", "delta"))
    if len(terms) < 2 or len(units) > 1:
        raise ValueError("budget needs a path, epsilon and delta, and at most one unit.")
    print(PrivacyBudget(arguments[0], **terms, unit=units[0].removeprefix("unit=") if units else "item").report())


def _numbers(arguments: Sequence[str], names: Sequence[str]) -> dict[str, Any]:
    settings = {}
    for argument in arguments:
        name, _, text = argument.partition("=")
        if name not in names:
            raise ValueError(f"{argument!r} is not one of {', '.join(f'{name}=' for name in names)}.")
        if name in settings:
            raise ValueError(f"{name} is given twice.")
        try:
            settings[name] = float(text)
        except ValueError:
            raise ValueError(f"{name} must be a number, got {text!r}.") from None
    return settings


COMMANDS: dict[str, tuple[Callable[[Sequence[str]], None], str]] = {
    "plan": (_plan, _PLAN_USAGE),
    "budget": (_budget, _BUDGET_USAGE),
    "report": (_report, _REPORT_USAGE),
}
