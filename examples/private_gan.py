"""A private conditional GAN on the digits, with a gradient penalty (Gulrajani et al., arXiv 1704.00028).

Only the critic sees real digits, so only its steps take a draw. The generator learns from the critic, which is
post-processing. It is judged by a classifier that is trained on its samples and tested on real held-out digits.

python examples/private_gan.py [--quick] [--no-privacy] [--epsilon 3]
"""

import argparse

import lightning as L
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import DataLoader, TensorDataset

from lightning_persample import DifferentialPrivacy

LATENT, PENALTY, GENERATED = 8, 10.0, 256


class Generator(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(LATENT + 10, 64), nn.ReLU(), nn.Linear(64, 64), nn.Sigmoid())

    def forward(self, labels):
        latent = torch.randn(len(labels), LATENT, device=labels.device)
        return self.net(torch.cat([latent, 3 * F.one_hot(labels, 10)], 1))


class Critic(nn.Module):
    """A score for each class. It is small, because every weight gets noise."""

    def __init__(self):
        super().__init__()
        self.direct = nn.Linear(64, 10, bias=False)
        self.net = nn.Sequential(nn.Linear(64, 16), nn.LeakyReLU(0.2), nn.Linear(16, 10, bias=False))

    def forward(self, images, labels):
        centred = images - 0.3
        return ((self.direct(centred) + self.net(centred)) * F.one_hot(labels, 10)).sum(1)


class GAN(L.LightningModule):
    def __init__(self, private):
        super().__init__()
        self.automatic_optimization, self.private = False, private
        self.generator, self.critic = Generator(), Critic()
        self.average = AveragedModel(self.generator, multi_avg_fn=get_ema_multi_avg_fn(0.98)).requires_grad_(False)

    def critic_loss(self, batch):
        real, labels = batch
        with torch.no_grad():
            fake = self.generator(labels)
        between = torch.lerp(fake, real, torch.rand(len(real), 1, device=self.device)).requires_grad_()
        (slope,) = torch.autograd.grad(self.critic(between, labels).sum(), between, create_graph=True)
        penalty = (slope.norm(dim=1) - 1).relu().square()
        return (self.critic(fake, labels) - self.critic(real, labels) + PENALTY * penalty).mean()

    def training_step(self, draw):
        for_critic, for_generator = self.optimizers()
        if self.private:
            draw.backward(self.critic_loss, parameters=self.critic.parameters())
        else:  # It is an ordinary batch.
            for_critic.zero_grad()
            self.manual_backward(self.critic_loss(draw))
        for_critic.step()

        labels = torch.arange(GENERATED, device=self.device) % 10
        for_generator.zero_grad()
        self.manual_backward(-self.critic(self.generator(labels), labels).mean())
        for_generator.step()
        self.average.update_parameters(self.generator)

    def configure_optimizers(self):
        return (
            torch.optim.Adam(self.critic.parameters(), lr=0.01, betas=(0.5, 0.9)),
            torch.optim.Adam(self.generator.parameters(), lr=0.003, betas=(0.5, 0.9)),
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="12 epochs, not 40")
    parser.add_argument("--no-privacy", action="store_true")
    parser.add_argument("--epsilon", type=float, default=3.0)
    options = parser.parse_args()
    torch.manual_seed(0)

    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    images = (images / 16).float()
    train, test = torch.randperm(len(labels)).split(1440)
    loader = DataLoader(TensorDataset(images[train], labels[train]), batch_size=240, shuffle=True)

    model = GAN(private=not options.no_privacy)
    dp = DifferentialPrivacy(target_epsilon=options.epsilon, delta=1e-5, max_grad_norm=1.0, micro_batch_size=512)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    epochs = 12 if options.quick else 40
    L.Trainer(max_epochs=epochs, callbacks=[dp] if model.private else [], devices=1, **quiet).fit(model, loader)
    if model.private:
        print(f"epsilon {dp.epsilon:.2f}, {dp.report().graph_steps} of {dp.steps} steps on the graph method")

    wanted = torch.arange(5000) % 10
    classifier = LogisticRegression(max_iter=1000).fit(model.average(wanted), wanted)
    print(f"accuracy {classifier.score(images[test], labels[test]):.3f}")


if __name__ == "__main__":
    main()
