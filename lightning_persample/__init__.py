"""Per-sample gradients and differentially private training for PyTorch Lightning."""

import atexit as _atexit
from importlib.metadata import version as _version

from lightning_persample import _gloo, fmodule, tensor_utils, tracking
from lightning_persample.gradients._autograd import count_parameters, graph_parameters
from lightning_persample.gradients._engine import PerSampleEngine
from lightning_persample.gradients._result import SampleGradients
from lightning_persample.gradients.recording._samplers import register_grad_sampler
from lightning_persample.plugin._private import DifferentialPrivacy
from lightning_persample.plugin._strategy import PerSampleStrategy
from lightning_persample.plugin.observer._callback import PerSampleGradients
from lightning_persample.privacy._audit import AuditResult, MembershipAudit
from lightning_persample.privacy._batch_norm import replace_batch_norm
from lightning_persample.privacy._draw import Draw
from lightning_persample.privacy._errors import PrivacyError
from lightning_persample.privacy._training import PrivateTraining
from lightning_persample.privacy.accounting._planning import PrivacyPlan, plan_privacy
from lightning_persample.privacy.reporting._report import PrivacyReport
from lightning_persample.privacy.study._budget import PrivacyBudget
from lightning_persample.privacy.study._report import StudyReport

__version__ = _version("lightning-persample")

# Registered on import, so that it runs after any exit handler that a script adds later.
_atexit.register(_gloo.wait_for_gloo_threads)

__all__ = [
    "AuditResult",
    "DifferentialPrivacy",
    "Draw",
    "MembershipAudit",
    "PerSampleEngine",
    "PerSampleGradients",
    "PerSampleStrategy",
    "PrivacyBudget",
    "PrivacyError",
    "PrivacyPlan",
    "PrivacyReport",
    "PrivateTraining",
    "SampleGradients",
    "StudyReport",
    "count_parameters",
    "fmodule",
    "graph_parameters",
    "plan_privacy",
    "register_grad_sampler",
    "replace_batch_norm",
    "tensor_utils",
    "tracking",
]
