"""Two fits in threads patch the same classes and modules, and end in any order."""

from itertools import chain, permutations
from types import SimpleNamespace

import pytest

from lightning_persample._patch import patch_attributes, patch_method


@pytest.mark.parametrize("ends", list(permutations(range(3))))
def test_the_latest_patch_in_force_holds_and_none_outlives_its_block(ends):
    kind, owner = type("Kind", (), {"method": "own"}), SimpleNamespace(kept="own")
    blocks = [[patch_method(kind, "method", n), patch_attributes(owner, kept=n, added=n)] for n in range(3)]
    for patch in chain(*blocks):
        patch.__enter__()
    for count, number in enumerate(ends):
        assert kind.method == owner.kept == owner.added == max(ends[count:])
        for patch in blocks[number]:
            patch.__exit__(None, None, None)
    assert kind.method == "own" and vars(owner) == {"kept": "own"}
