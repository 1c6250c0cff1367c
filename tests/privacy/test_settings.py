import math
import re

import numpy as np
import pytest
import torch

from lightning_persample import DifferentialPrivacy
from tests.privacy.training import Module, fit, mlp, private, regression

WRONG = {
    "delta": [0, 1, -0.1, math.nan, "1e-5", None],
    "max_grad_norm": [0, -1.0, math.nan, math.inf, True, [1.0]],
    "noise_multiplier": [-0.5, math.nan, math.inf],
    "target_epsilon": [0, -3, math.nan, math.inf],
    "clipping": ["global", None],
    "clipping_quantile": [0, 1.5, math.nan],
    "statistics": ["on", True],
    "expected_batch_size": [0, -4, math.nan],
    "total_steps": [0, 2.5, math.inf],
    "secure_noise": ["yes"],
    "seed": [1.5, "abc"],
}


@pytest.mark.parametrize(("name", "value"), [(name, value) for name, values in WRONG.items() for value in values])
def test_a_wrong_argument_is_named_with_its_value(name, value):
    with pytest.raises(ValueError, match=f"{name}.*{re.escape(repr(value))}"):
        private(**{name: value})


@pytest.mark.parametrize("given", [{}, {"target_epsilon": 3.0, "noise_multiplier": 1.0}])
def test_exactly_one_of_epsilon_and_noise_is_needed(given):
    with pytest.raises(ValueError, match="exactly one of target_epsilon and noise_multiplier"):
        DifferentialPrivacy(delta=1e-5, max_grad_norm=1.0, **given)


def test_a_seed_warns():
    with pytest.warns(UserWarning, match="only while the seed is secret"):
        private(seed=7)


def test_numpy_settings_do_not_stop_a_checkpoint_loading_safely():
    numbers = {"target_epsilon": np.float64(3), "max_grad_norm": np.float32(1), "expected_batch_size": np.int64(4)}
    dp = private(**numbers, total_steps=np.int64(2), clipping=np.str_("adaptive"))
    fit(Module(mlp()), regression(8), dp, 2).save_checkpoint("last.ckpt")
    assert dp.state_key in torch.load("last.ckpt", weights_only=True)["callbacks"]
