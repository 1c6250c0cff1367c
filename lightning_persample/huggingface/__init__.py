"""Private training with `transformers.Trainer`, and with TRL's `SFTTrainer` and `DPOTrainer`."""

from lightning_persample.huggingface._trainer import TrainerPrivacy, make_private

__all__ = ["TrainerPrivacy", "make_private"]
