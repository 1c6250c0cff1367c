"""The set-ups of a Trainer that private training cannot cover."""

import sys
from collections.abc import Sized
from typing import Any

from torch.utils.data import IterableDataset

from lightning_persample.huggingface._data import is_packed

OTHER_DATASET = (
    "train_dataset has been replaced since make_private read the ids in group_by. Make a new Trainer, and pass "
    "make_private the earlier report as continues=."
)
_TRL_TRAINERS = ("SFTTrainer", "DPOTrainer", "_BaseTrainer", "BaseTrainer")
_PACK_BY_PERSON = "To pack, call trl.pack_dataset on each person's rows, add a column of ids, and name it in group_by."


def check_trainer(trainer: Any) -> None:
    if "transformers" not in sys.modules or not isinstance(trainer, sys.modules["transformers"].Trainer):
        raise TypeError(
            f"trainer must be a transformers.Trainer, found {type(trainer).__name__}. A Lightning Trainer takes the "
            "DifferentialPrivacy callback."
        )


def problems(trainer: Any, *, grouped: bool, budget: Any) -> list[str]:
    return _of_class(trainer, grouped) + _of_data(trainer, grouped) + _of_arguments(trainer, budget)


def _of_class(trainer: Any, grouped: bool) -> list[str]:
    found = []
    for kind in type(trainer).__mro__:
        package, name = kind.__module__.partition(".")[0], kind.__name__
        if package == "trl" and name not in _TRL_TRAINERS:
            return [f"TRL's {name} is not covered, as a row's loss may use other rows. Use SFTTrainer or DPOTrainer."]
        if package not in ("trl", "transformers") and "training_step" in vars(kind):
            found.append(f"{name} overrides training_step, which a private step replaces. Override compute_loss.")
        if package not in ("trl", "transformers") and "get_train_dataloader" in vars(kind) and grouped:
            found.append(
                f"{name} overrides get_train_dataloader, so its rows may not be those that group_by has ids for. Give "
                "the Trainer the rows as train_dataset."
            )
    return found


def _of_data(trainer: Any, grouped: bool) -> list[str]:
    dataset = trainer.train_dataset
    if isinstance(dataset, IterableDataset) or not isinstance(dataset, Sized) or not len(dataset):
        return [
            f"train_dataset must have rows that can be drawn by index, found {type(dataset).__name__}. Load the "
            "dataset without streaming=True."
        ]
    if getattr(trainer.args, "packing", False):
        return [f"packing=True joins the texts of several people in one row. Set packing=False. {_PACK_BY_PERSON}"]
    if is_packed(dataset) and not grouped:
        return [f"The rows of train_dataset are packed, so each may hold several people's texts. {_PACK_BY_PERSON}"]
    return []


def _of_arguments(trainer: Any, budget: Any) -> list[str]:
    args, accelerator = trainer.args, trainer.accelerator
    parallelism = getattr(accelerator, "parallelism_config", None)
    sampling = getattr(args, "train_sampling_strategy", "random")
    reasons = {
        "DeepSpeed, FSDP, and tensor or context parallelism are not covered. Start one whole model on each device "
        "with torchrun.": trainer.is_deepspeed_enabled
        or trainer.is_fsdp_enabled
        or (parallelism is not None and parallelism.total_size > parallelism.dp_replicate_size),
        "With several GPUs in one process the Trainer uses DataParallel. Start the script with torchrun, or set "
        "CUDA_VISIBLE_DEVICES to one GPU.": args.n_gpu > 1,
        "fp16=True rescales the gradients in a backward pass that a private step does not make. Use bf16=True.": (
            accelerator.mixed_precision in ("fp16", "fp8")
        ),
        "model_init makes a new model for each run, as in a search, whose cost epsilon would not cover. Pass model=.": (
            trainer.model_init is not None
        ),
        "auto_find_batch_size=True starts training again with another sample rate. To save memory, pass make_private "
        "a micro_batch_size.": args.auto_find_batch_size,
        "include_num_input_tokens_seen would log an exact count from the data. Leave it out.": (
            args.include_num_input_tokens_seen not in ("no", False)
        ),
        f"train_sampling_strategy={sampling!r} chooses batches by the data, but a private step draws each row "
        "independently. Leave it out.": sampling not in ("random", "sequential"),
        "The Trainer's evaluation is exact, so the budget could not count it. Set eval_strategy='no', and score the "
        "model afterwards with budget.evaluate.": budget is not None
        and (args.eval_strategy != "no" or args.eval_on_start),
        "debug='underflow_overflow' prints values from the samples. Leave it out.": "underflow_overflow" in args.debug,
        "A LOMO or layerwise optimizer steps in the backward pass, before clipping and noise. Choose another optim.": (
            any(word in str(args.optim).lower() for word in ("lomo", "layerwise"))
        ),
        "activation_offloading=True is not covered. Use activation checkpointing, or a smaller micro_batch_size.": (
            getattr(args, "activation_offloading", False)
        ),
        "The 'aot' losses of DPO rank each pair against the others in its batch. Choose another loss_type.": any(
            name.startswith("aot") for name in getattr(trainer, "loss_types", ())
        ),
    }
    return [reason for reason, applies in reasons.items() if applies]
