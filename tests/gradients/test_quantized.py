"""Adapters on frozen quantized weights, and operators of other packages whose inside is recorded."""

import ctypes
import sys
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, default_collate

from lightning_persample import PrivateTraining
from tests.plugin.parts import noiseless, trainer

pytestmark = pytest.mark.filterwarnings("ignore")

WIDTH, BOUND = 64, 0.1


def trainable(net):
    return [parameter for parameter in net.parameters() if parameter.requires_grad]


def flat(tensors):
    return torch.cat([tensor.detach().flatten().double() for tensor in tensors])


def clipped_by_hand(net, loss, items):
    total = 0
    for item in items:
        net.zero_grad()
        with torch.compiler.set_stance("force_eager"):  # Some of bitsandbytes' kernels compile themselves.
            loss(net, default_collate([item])).backward()
        gradient = flat(parameter.grad for parameter in trainable(net))
        total += gradient * min(1, BOUND / gradient.norm())
    return total / len(items)


def classify(net, batch):
    return F.cross_entropy(net(batch[0]).mean(1), batch[1])


def assert_as_by_hand(build, *, count=4, method="auto", ends_on="graph", tolerance=1e-4):
    """Two steps, as only the first meets the state that a layer sets up on its first call. One item is an outlier."""
    items = [(torch.randn(5, WIDTH) * (1 if i else 30), i % 3) for i in range(count)]
    net, twin = (torch.manual_seed(0) and build() for _ in range(2))
    expected = clipped_by_hand(twin, classify, items)
    settings = dict(noise_multiplier=0, max_grad_norm=BOUND, delta=1e-5, method=method)
    private = PrivateTraining(net, DataLoader(items, count), **settings)

    def step():
        net.zero_grad()
        next(iter(private)).backward(lambda batch: classify(net, batch))
        assert (flat(each.grad for each in trainable(net)) - expected).norm() < tolerance * expected.norm()

    step(), step()
    assert private.report().method == ends_on
    return step


class Adapted(nn.Module):
    def __init__(self, base, checkpointed=False):
        super().__init__()
        self.base, self.checkpointed = base.requires_grad_(False), checkpointed
        self.adapter = nn.Sequential(nn.Linear(WIDTH, 2, False), nn.Linear(2, WIDTH, False))

    def forward(self, x):
        again = self.checkpointed and x.requires_grad
        return (checkpoint(self.base, x, use_reentrant=True) if again else self.base(x)) + self.adapter(x)


def adapted(layer, **options):
    return nn.Sequential(Adapted(layer(), **options), nn.Tanh(), Adapted(layer(), **options), nn.Linear(WIDTH, 3))


@pytest.fixture
def bnb(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "kernels", None)  # On some CPUs it would download a kernel.
        return pytest.importorskip("bitsandbytes")


LAYERS = {
    "4 bits": lambda bnb: bnb.nn.Linear4bit(WIDTH, WIDTH, bias=False, compress_statistics=False),
    "4 bits, cast bias": lambda bnb: bnb.nn.Linear4bit(WIDTH, WIDTH, quant_type="nf4", compute_dtype=torch.bfloat16),
    "8 bits": lambda bnb: bnb.nn.Linear8bitLt(WIDTH, WIDTH, has_fp16_weights=False),
    "8 bits, outliers": lambda bnb: bnb.nn.Linear8bitLt(WIDTH, WIDTH, has_fp16_weights=False, threshold=6.0),
}


@pytest.mark.parametrize(("training", "method"), [(True, "auto"), (False, "auto"), (True, "loop")])
@pytest.mark.parametrize("name", LAYERS)
def test_adapters_on_bitsandbytes(name, training, method, bnb):
    """In eval mode a CPU multiplies in 8 bits as CUDA does, and may repack 4-bit weights for a kernel of its own."""

    def build():
        return adapted(lambda: LAYERS[name](bnb).to("cpu")).train(training)

    assert_as_by_hand(build, method=method, ends_on="loop" if method == "loop" else "graph", tolerance=5e-3)


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.counts[func.namespace] += 1
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_weight_is_unpacked_once_for_all_samples(checkpointed, bnb):
    counts = []
    for count in 2, 6:
        step = assert_as_by_hand(
            lambda: adapted(lambda: LAYERS["4 bits"](bnb).to("cpu"), checkpointed=checkpointed), count=count
        )
        with Calls() as calls:
            step()
        counts.append(calls.counts["bitsandbytes"])
    assert counts[0] == counts[1] > 0


@pytest.mark.slow
@pytest.mark.parametrize("bits", [4, 8])
def test_qlora_as_peft_sets_it_up(bits, bnb):
    import lightning as L
    import peft
    import transformers

    sizes = dict(hidden_size=WIDTH, intermediate_size=WIDTH, num_attention_heads=2, num_key_value_heads=2)
    config = transformers.Qwen2Config(vocab_size=20, num_hidden_layers=1, use_cache=False, **sizes)
    transformers.Qwen2ForCausalLM(config).save_pretrained("base")
    four = dict(bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=torch.bfloat16)
    quantization = transformers.BitsAndBytesConfig(**{f"load_in_{bits}bit": True}, **four)

    class Tuned(L.LightningModule):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            base = transformers.Qwen2ForCausalLM.from_pretrained(
                "base", quantization_config=quantization, device_map="cpu"
            )
            lora = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
            self.net = peft.get_peft_model(peft.prepare_model_for_kbit_training(base), lora).train()

        def training_step(self, batch):
            return self.net(input_ids=batch, labels=batch).loss

        def configure_optimizers(self):
            return torch.optim.SGD(trainable(self), lr=1.0)

    items, module = list(torch.randint(20, (4, 6))), Tuned()
    expected, before = clipped_by_hand(Tuned(), Tuned.training_step, items), flat(trainable(module))
    trainer(dp := noiseless(items, max_grad_norm=BOUND)).fit(module, DataLoader(items, 4))
    assert (before - flat(trainable(module)) - expected).norm() < 5e-3 * expected.norm()
    assert dp.report().method == "graph"


def by_address(x, weight):
    result = (x @ weight).contiguous()
    ctypes.memmove((out := torch.empty_like(result)).data_ptr(), result.data_ptr(), result.nbytes)
    return out


KERNELS = {
    "generic": {"default": torch.matmul},
    "alike": {"default": torch.matmul, "cpu": lambda x, weight: (weight.T @ x.mT).mT.contiguous()},
    "repacked": {"default": torch.matmul, "cpu": lambda x, weight: x @ weight.T},
    "unreadable": {"default": lambda x, weight: x @ weight[1:], "cpu": torch.matmul},
    "hidden": {"default": by_address},
}
for _name, _kernels in KERNELS.items():
    torch.library.define(f"packed::{_name}", "(Tensor x, Tensor weight) -> Tensor")
    for _device, _kernel in _kernels.items():
        torch.library.impl(f"packed::{_name}", _device, _kernel)
    torch.library.register_autograd(f"packed::{_name}", lambda context, gradient: (gradient, None))


@pytest.mark.parametrize("name", KERNELS)
def test_a_generic_kernel_is_recorded_only_if_it_computes_what_the_devices_does(name):
    class Packed(nn.Linear):
        def forward(self, x):
            return getattr(torch.ops.packed, name)(x, self.weight)

    ends_on = "loop" if name == "hidden" else "graph"
    step = assert_as_by_hand(lambda: adapted(lambda: Packed(WIDTH, WIDTH)), ends_on=ends_on)
    with Calls() as calls:
        step()
    assert (calls.counts["packed"] >= 2 * 4) == (name not in ("generic", "alike"))
