import numpy as np
import pytest


@pytest.mark.slow
def test_ids_come_from_a_file_and_stay_out_of_the_run_folder(command, own):
    np.save("ids.npy", [f"secret-{row // 4}" for row in range(32)])
    outcome = command(*own, "logger=csv", "privacy.group_by={_target_:numpy.load,file:ids.npy}", "privacy.unit=patient")
    assert outcome.status == 0, outcome.err
    report = outcome.json()["report"]
    assert (report["unit"], report["dataset_size"], report["sample_rate"]) == ("patient", 8, 0.25)
    assert not any(b"secret-" in path.read_bytes() for path in outcome.folder.rglob("*") if path.is_file())


@pytest.mark.slow
def test_a_position_names_the_id_in_an_item(command, own):
    report = command(*own, "privacy.group_by=0").json()["report"]
    assert (report["unit"], report["dataset_size"]) == ("group", 32)


@pytest.mark.parametrize(("value", "words"), [("[1,1,2]", "cannot list them"), ("name", "function in group_by failed")])
def test_mistakes(command, own, value, words):
    outcome = command(*own, f"privacy.group_by={value}")
    assert outcome.status and words in outcome.err and "Traceback" not in outcome.err
