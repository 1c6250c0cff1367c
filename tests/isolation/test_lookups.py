"""State that the step reaches by ways that its source does not show, and data that it holds and never uses."""

import array
import copy
import gc
import importlib
import operator
import pickle
import queue
import sys
import threading
import tracemalloc
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from functools import cache, lru_cache
from types import ModuleType, SimpleNamespace

import lightning as L
import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader, Dataset

from lightning_persample import PrivacyError, PrivateTraining
from lightning_persample.privacy._kept_state import KeptState
from tests.isolation.steps import Model, by_hand, fit, rows
from tests.plugin.parts import private, trainer

ROWS = rows(count=12)
KEPT, _buffers, __cache__ = [0.0], [0.0], [0.0]
ARRAY = np.zeros(5000)
TENSOR = torch.from_numpy(ARRAY)


class Items(Dataset):
    def __init__(self, items):
        self.items, self.kept, self.weights = items, [0.0], [0.0] * 2000

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        return self.items[index]


class Keeps(L.Callback):
    def __init__(self):
        self.kept = [0.0]


class Holder:
    shared = [0.0] * 2000

    def __init__(self):
        self.kept = [0.0]

    @cache  # noqa: B019
    def cached(self):
        return [0.0]


@lru_cache
def singleton():
    return {"kept": [0.0]}


def nested(depth):
    return SimpleNamespace(inner=nested(depth - 1)) if depth else [0.0]


def innermost(value):
    return value if isinstance(value, list) else innermost(value.inner)


def imported_late(m):
    import hiding_place

    return hiding_place.kept


def in_another_thread(m):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(lambda: m.holder.kept).result()


def under_a_transform(m):
    found = []
    torch.vmap(lambda x: found.append(m.large) or x)(torch.ones(1))
    return found[0]


def write_and_look(_, place, value):
    ARRAY[place] = value
    return TENSOR


def rebinding(owner, name):
    """Its first item is that attribute."""
    methods = {
        "__getitem__": lambda *_: getattr(owner, name),
        "__setitem__": lambda _, at, to: setattr(owner, name, to),
    }
    return type("Attribute", (), methods)()


# Each gives a sequence whose first item starts at zero.
WAYS = {
    "a computed name": lambda m: operator.attrgetter("dloh"[::-1] + "er.kept")(m),
    "a computed global": lambda m: globals()["kept".upper()],
    "all attributes": lambda m: next(each for each in vars(m).values() if type(m.twin) is each.__class__).kept,
    "all globals": lambda m: next(value for name, value in globals().items() if name.endswith("EPT")),
    "a copy of the attributes": lambda m: copy.copy(m).holder.kept,
    "a global with the name of a layer's table": lambda m: _buffers,
    "a global with a special name": lambda m: __cache__,
    "an array, and then a tensor on its memory": lambda m: type(
        "Both", (), {"__getitem__": lambda *_: ARRAY[0], "__setitem__": write_and_look}
    )(),
    "a special name": lambda m: rebinding(m, "__kept__"),
    "an import": imported_late,
    "importlib": lambda m: importlib.import_module("hiding" + "_place".lower()).kept,
    "sys.modules": lambda m: sys.modules["HIDING_PLACE".lower()].kept,
    "a callback": lambda m: next(each for each in m.trainer.callbacks if isinstance(each, Keeps)).kept,
    "a plugin": lambda m: rebinding(m.trainer.strategy.precision_plugin, "kept"),
    "the trainer's metrics": lambda m: m.trainer.progress_bar_metrics["kept"],
    "the hyperparameters": lambda m: m.hparams.kept,
    "the training dataset": lambda m: m.trainer.train_dataloader.dataset.kept,
    "a class's long list": lambda m: m.holder.shared,
    "a weight for each item": lambda m: m.data.weights,
    "a loader's dataset": lambda m: m.loader.dataset.kept,
    "deep in a library's objects": lambda m: innermost(m.deep),
    "a library's long list": lambda m: m.long.values,
    "an array of objects": lambda m: m.objects[0],
    "an array.array": lambda m: m.numbers,
    "a large tensor": lambda m: m.large,
    "a view of a tensor": lambda m: (m.small.add_(0), m.view)[1][0],
    "a memory view": lambda m: m.memory,
    "a cached result": lambda m: singleton()["kept"],
    "a cached method's result": lambda m: m.holder.cached(),
    "a weak reference": lambda m: m.weak().kept,
    "a thread's own": lambda m: m.local.kept,
    "another thread": in_another_thread,
    "a transform": under_a_transform,
}


@pytest.mark.parametrize("way", WAYS)
def test_state_that_only_real_items_reach_is_put_back(way, monkeypatch):
    """The first writer finds the state unknown, and the second comes after calls that changed nothing."""

    def step(m, x, y, names):
        if names[0] not in ("reads", "writes"):
            return m.head.bias.sum()
        seen.append(float((kept := WAYS[way](m))[0]))
        if names[0] == "writes":
            kept[0] = 1.0
        return m.head.bias.sum()

    seen, module, far = Seen(), ModuleType("hiding_place"), Holder()
    module.kept, names = [0.0], ["idle", "idle", "writes", "reads", "idle", "writes", "reads"]
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.setattr(KeptState, "judge", lambda *_: None)
    model = Model(step, holder=Holder, twin=Holder, deep=lambda: nested(80), local=threading.local)
    model.data, model.loader = Items([(*ROWS[0], name) for name in names]), DataLoader(Items(ROWS))
    model.long, model.numbers = SimpleNamespace(values=[0.0] * 2000), array.array("d", [0])
    model.objects, model.weak = np.array([[0.0], None], dtype=object), weakref.ref(far)
    model.large, model.small = torch.zeros(2**21 + 1, device="cpu"), torch.zeros(2, device="cpu")
    model.view, model.local.kept, model.hparams.kept, model.__kept__ = [model.small[:]], [0.0], [0.0], 0.0
    model.memory = memoryview(bytearray(8)).cast("d")
    singleton(), model.holder.cached()
    model.on_train_start = lambda: model.trainer.progress_bar_metrics.update(kept=[0.0])
    fitter = trainer(private(expected_batch_size=7, method="loop"), Keeps(), max_steps=2)
    fitter.strategy.precision_plugin.kept = 0.0
    fitter.fit(model, DataLoader(model.data, 7))
    assert seen.all() == [0.0] * 8


class Seen:
    """A list that is not put back."""

    def __init__(self):
        self.queue = queue.SimpleQueue()
        self.append = self.queue.put

    def all(self):
        return [self.queue.get() for _ in range(self.queue.qsize())]


def test_a_module_that_a_real_item_is_the_first_to_import_keeps_nothing_of_it(tmp_path, monkeypatch):
    def step(m, x, y, names):
        if names[0] == "real":
            import late_package.part

            seen.append(late_package.part.kept[0])
            late_package.part.kept[0] = 1.0
        return m.head.bias.sum()

    (package := tmp_path / "late_package").mkdir()
    (package / "__init__.py").touch()
    (package / "part.py").write_text("kept = [0.0]")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(KeptState, "judge", lambda *_: None)
    seen = Seen()
    fit(step, [(x, y, "real") for x, y in ROWS[:4]], steps=2)
    assert seen.all() == [0.0] * 8
    del sys.modules["late_package"], sys.modules["late_package.part"]


def test_a_value_from_a_listed_name_takes_arithmetic_and_the_steps_warning_filter_ends_with_it():
    def step(m, x, y):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ImportWarning, lineno=7)
            (factor,) = ((1 + 2 * getattr(m, name))[0] for name in vars(m) if name[:3] == "big")
        return float(factor) / 3 * F.cross_entropy(m(x), y)

    model = Model(step, big=lambda: np.ones(2**18 + 1))
    trainer(private(expected_batch_size=12), max_steps=1).fit(model, DataLoader(ROWS, 12))
    assert not any(each[-1] == 7 for each in warnings.filters)


def test_engines_in_two_threads_leave_the_globals_and_torch_as_they_were():
    def train(model):
        run = PrivateTraining(
            model, DataLoader(ROWS, 12), noise_multiplier=1, max_grad_norm=1, delta=1e-5, method="loop"
        )
        for _ in range(4):
            next(iter(run)).backward(lambda batch: F.cross_entropy(model(batch[0]), batch[1]) + KEPT[0])

    before, forward = dict(globals()), nn.parallel.DistributedDataParallel.forward
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(train, [nn.Linear(8, 2), nn.Linear(8, 2)]))
    assert nn.parallel.DistributedDataParallel.forward is forward
    assert all(type(key) is str and before.get(key, value) is value for key, value in globals().items())


def test_a_datasets_long_containers_and_many_records_come_as_they_are():
    def step(m, x, y):
        assert type(m.data.weights) is list and type(copy.copy(m.records[-1]).values) is list
        return F.cross_entropy(m(x), y)

    found = fit(step, ROWS, data=lambda: Items([]), records=lambda: [SimpleNamespace(values=[1]) for _ in range(99)])
    assert found.report.method == "graph"


def test_a_generator_that_is_found_late_leaves_the_global_stream_alone():
    def step(m, x, y, names):
        before = torch.get_rng_state()
        if names[0] == "real":
            m.generator.random()
            seen.append(torch.equal(before, torch.get_rng_state()))
        return m.head.bias.sum()

    seen = Seen()
    fit(step, [(*ROWS[0], "real")] * 2, generator=np.random.default_rng)
    assert seen.all() == [True, True]


def test_a_star_import_in_the_step_keeps_no_stand_in(tmp_path, monkeypatch):
    def step(m, x, y):
        importlib.import_module("takes_all")
        return F.cross_entropy(m(x), y)

    (tmp_path / "takes_all.py").write_text(f"from {__name__} import *")
    monkeypatch.syspath_prepend(tmp_path)
    fit(step, ROWS)
    assert sys.modules.pop("takes_all").KEPT is KEPT


def test_a_context_variable_that_stays_set_is_refused():
    def step(m, x, y):
        m.variable.set(x.tolist())
        return F.cross_entropy(m(x), y)

    with pytest.raises(PrivacyError, match="ContextVar"):
        fit(step, ROWS, variable=lambda: ContextVar("top"))


def test_a_call_sees_its_globals_and_attributes_as_they_are_and_leaves_them_so():
    def step(m, x, y):
        twin = pickle.loads(pickle.dumps(vars(m.data)))
        assert twin == {"items": [1, 2], "kept": [0.0], "weights": [0.0] * 2000} and list(globals()) == names
        assert KEPT is sys.modules[__name__].KEPT and type(m.holder) is Holder
        return F.cross_entropy(m(x), y)

    names = list(globals())
    found = fit(step, ROWS, holder=Holder, data=lambda: Items([1, 2]))
    torch.testing.assert_close(found.total, by_hand(lambda m, x, y: F.cross_entropy(m(x), y), ROWS).cpu())
    assert {type(key) for key in (*globals(), *sys.modules)} == {str} and list(globals()) == names


def test_a_write_in_the_middle_of_a_snapshot_spoils_nothing_else(monkeypatch):
    def step(m, x, y):
        assert m.holder.kept == [0.0] and type(m.counts) is dict
        return F.cross_entropy(m(x), y)

    def count(*_):
        if 0 < len(counts) < 500:
            counts[len(counts)] = None

    counts, thresholds = {}, gc.get_threshold()
    model = Model(step, counts=lambda: counts, holder=Holder)
    model.on_train_batch_start = lambda *_: counts.clear() or counts.update({0: None})
    model.on_train_batch_end = lambda *_: counts.clear()
    monkeypatch.setattr(KeptState, "judge", lambda *_: None)
    gc.callbacks.append(count)
    gc.set_threshold(20, 10**6, 10**6)
    try:
        trainer(private(expected_batch_size=12, method="loop"), max_steps=3).fit(model, DataLoader(ROWS, 12))
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.remove(count)
    assert model.holder.kept == [0.0] and model.step is step and len(model.sums) == 3


def test_a_metric_in_a_plain_list_gets_noisy_means():
    def step(m, x, y):
        m.metrics[0].update(torch.ones_like(y))
        return F.cross_entropy(m(x), y)

    model = Model(step, metrics=lambda: [torchmetrics.MeanMetric()])
    trainer(private(noise_multiplier=0, expected_batch_size=12), max_steps=2, accelerator="cpu").fit(
        model, DataLoader(ROWS, 12)
    )
    assert float(model.metrics[0].compute()) == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("place", ["a global", "an attribute", "a class", "a dataset whose length is read"])
@pytest.mark.slow
def test_memory_does_not_grow_with_data_that_the_step_does_not_use(place, monkeypatch):
    def peak(count):
        model, data = nn.Linear(8, 2), [{"values": np.zeros(8)} for _ in range(count)]
        if place == "a global":
            monkeypatch.setitem(globals(), "DATA", data)
        elif place == "a class":
            model.data = type("Data", (Holder,), {"items": data})()
        else:
            model.data = data if place == "an attribute" else Items(data)
        run = PrivateTraining(model, DataLoader(ROWS, 12), noise_multiplier=1, max_grad_norm=1, delta=1e-5)
        tracemalloc.start()
        next(iter(run)).backward(
            lambda batch: F.cross_entropy(model(batch[0]), batch[1]) / (len(model.data) if "length" in place else 1)
        )
        found = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return found

    assert peak(2000) + 10**6 > peak(40_000)


RANDOM = None


class UsesGlobalsRarely(Items):
    """Item 7 is none of those that are fetched for checks."""

    def __getitem__(self, index):
        return self.change(index), 0


def test_a_global_generator_that_few_items_use_is_seeded_secretly(monkeypatch):
    def drawn():
        monkeypatch.setitem(globals(), "RANDOM", np.random.default_rng(0))
        data, model = UsesGlobalsRarely(range(200)), nn.Linear(1, 1, bias=False)
        data.change = lambda index: torch.tensor([RANDOM.random() if index == 7 else 0.0])
        run = PrivateTraining(model, DataLoader(data, 200), noise_multiplier=0, max_grad_norm=1, delta=1e-5)
        next(iter(run)).backward(lambda batch: model(batch[0]).sum())
        return model.weight.grad.item()

    assert drawn() != drawn()
