"""What is public, and which way imports go."""

import ast
import importlib
import inspect
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import pytest

import lightning_persample

PACKAGE = Path(lightning_persample.__file__).parent

# A name may join these lists, and none may leave.
PUBLIC = {
    "": "DifferentialPrivacy Draw PerSampleEngine PerSampleGradients PerSampleStrategy PrivacyError PrivacyReport "
    "PrivacyPlan PrivateTraining SampleGradients count_parameters fmodule graph_parameters plan_privacy "
    "AuditResult MembershipAudit "
    "PrivacyBudget StudyReport register_grad_sampler replace_batch_norm tensor_utils tracking",
    ".cli": "main",
    ".fmodule": "FModule average cos_sim dot element_wise_func exp from_vector get_module_from_model log normalize "
    "to_vector with_multi_gpus",
    ".huggingface": "TrainerPrivacy make_private",
    ".recipes": "BagAttention DigitBags Digits DigitsCNN",
    ".tensor_utils": "calc_sample_norms calc_sample_norms_one_layer filter_dilated_rows "
    "sum_over_all_but_batch_and_last_n unfold2d unfold3d",
    ".tracking": "ClippedFraction GradientNoiseScale MeanNormByItem MeanNormByLayer NormHistogram NormQuantiles "
    "create_workspace log_budget",
    ".conf": "",
}
# Folders that only group private files.
FOLDERS = """data distributed gradients gradients.forms gradients.loop gradients.recording gradients.replay model plugin
plugin.observer privacy privacy.accounting privacy.bands privacy.reporting privacy.study"""
PUBLIC |= {f".{folder}": "" for folder in FOLDERS.split()}
ARGUMENTS = {
    "DifferentialPrivacy": "delta max_grad_norm target_epsilon noise_multiplier clipping clipping_quantile "
    "expected_batch_size total_steps micro_batch_size method compile statistics secure_noise seed continues "
    "group_by unit bands noise_schedule budget share validation_share validation_group_by validation_bounds",
    "PerSampleEngine": "model loss_fn collate_fn method",
    "PerSampleGradients": "every_n_steps grad_sample method",
}
ARGUMENTS["PrivateTraining"] = "model loader epochs micro_batch_size method compile continues privacy"
EVERYWHERE = {"_errors", "torch", "numpy", "_torch", "_patch"}
MAY_IMPORT = {
    "model": set(),
    "data": {"model", "lightning_utilities"},
    "gradients": {"model", "data", "psutil", "torchmetrics"},
    "distributed": {"model", "data", "gradients"},
    "privacy": {"model", "data", "gradients", "distributed", "scipy", "cryptography", "dp_accounting", "tqdm"},
}
MAY_IMPORT["privacy"] |= {"_files", "filelock", "torchmetrics"}  # for a study's budget
OUR_PARTS_BELOW = {
    "tracking": {"gradients"},
    "plugin": {"model", "data", "gradients", "distributed", "privacy", "tracking"},
    "recipes": {"privacy"},
    "fmodule": set(),
    "huggingface": {"data", "gradients", "distributed", "privacy"},
    "cli": {"gradients", "privacy", "tracking", "plugin"},
}


@pytest.mark.parametrize("module", PUBLIC)
def test_public_names(module):
    exported = getattr(importlib.import_module("lightning_persample" + module), "__all__", [])
    assert sorted(exported) == sorted(PUBLIC[module].split())


def test_no_other_module_is_public():
    found = pkgutil.walk_packages(lightning_persample.__path__, ".", onerror=lambda name: None)
    names = {module.name for module in found} | {
        "." + ".".join(path.relative_to(PACKAGE).with_suffix("").parts) for path in PACKAGE.rglob("*.py")
    }
    assert {name for name in names if "._" not in name} <= PUBLIC.keys()


@pytest.mark.parametrize("name", ARGUMENTS)
def test_public_arguments(name):
    assert (
        list(inspect.signature(getattr(lightning_persample, name).__init__).parameters)[1:] == ARGUMENTS[name].split()
    )


def imports_of(part):
    """Our own parts by their folder's name, and other packages by theirs."""
    for path in (PACKAGE / part).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                yield from (alias.name.removeprefix("lightning_persample.").split(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.module == "lightning_persample":
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.level != 1:
                yield node.module.removeprefix("lightning_persample.").split(".")[0]


@pytest.mark.parametrize("part", MAY_IMPORT)
def test_the_core_needs_no_lightning(part):
    assert set(imports_of(part)) - sys.stdlib_module_names - {part} <= MAY_IMPORT[part] | EVERYWHERE


@pytest.mark.parametrize("part", OUR_PARTS_BELOW)
def test_imports_go_one_way(part):
    ours = {*MAY_IMPORT, *OUR_PARTS_BELOW}
    assert set(imports_of(part)) & ours - {part} <= OUR_PARTS_BELOW[part]


def test_lightning_is_patched_in_one_file():
    patching = {path.name for path in (PACKAGE / "plugin").rglob("*.py") if "patch_attributes" in path.read_text()}
    # The others patch the user's own objects: parameters with `grad_sample`, loggers, and metrics.
    assert patching == {"_patches.py", "_callback.py", "_logger_calls.py", "_private_logs.py"}


@pytest.mark.slow
def test_private_names_of_other_packages_live_in_one_file_for_each():
    nodes = [(path, node) for path in PACKAGE.rglob("*.py") for node in ast.walk(ast.parse(path.read_bytes()))]
    ours = {node.name for _, node in nodes if isinstance(node, ast.FunctionDef)} | {"_replace", "_make", "_getframe"}
    ours |= {node.id for _, node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    attributes = [(path, node) for path, node in nodes if isinstance(node, ast.Attribute)]
    ours |= {node.attr for _, node in attributes if ast.unparse(node.value) == "self"}
    foreign = {
        (path.name, ast.unparse(node))
        for path, node in attributes
        if re.fullmatch(r"_(?!saved_|target_)[^_].*", node.attr)
        and node.attr not in ours
        and ast.unparse(node.value) not in ("torch.ops.aten", "aten")
    }
    assert {name for name, _ in foreign} == {"_torch.py", "_lightning.py", "_loss.py"}, foreign


@pytest.mark.slow
def test_heavy_packages_wait_until_they_are_used():
    """Beyond what Lightning imports by itself."""
    code = "import sys, lightning; old = {*sys.modules}; import lightning_persample; print(*{*sys.modules} - old)"
    added = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "lightning_persample" in added
    assert not {"wandb", "hydra", "matplotlib", "sklearn", "dp_accounting"} & set(added)
