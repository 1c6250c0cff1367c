"""The command with correlated noise."""

import pytest

from lightning_persample import PrivacyReport
from lightning_persample.privacy.accounting._ledger import Ledger


@pytest.mark.slow
def test_a_resumed_run_starts_a_new_entry_and_counts_the_lost_steps_with_their_bands(command, own):
    arguments = *own, "trainer.max_epochs=3", "privacy.bands=2"
    failed = command(*arguments, "model.fail_at=6")
    taken, kept = (PrivacyReport.load(failed.folder / name) for name in ("", "checkpoints/last.ckpt"))
    resumed = command(*arguments, f"resume={failed.folder}")
    report, summary = PrivacyReport.load(resumed.folder), resumed.json()
    assert resumed.status == 0 and report.epsilon == summary["epsilon"] > taken.epsilon
    assert [entry[2:] for entry in report.entries] == [(kept.steps, 2), (report.steps - kept.steps, 2)]
    assert [entry[2:] for entry in Ledger.from_state_dict(summary["discarded"]).entries] == [
        (taken.steps - kept.steps, 2)
    ]
    assert "2 bands" in (resumed.folder / "privacy.md").read_text()
