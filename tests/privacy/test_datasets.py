"""What goes in: each item depends on its own record and on secret randomness, and each record is listed once."""

import functools
import itertools
import multiprocessing
import random
import time
from collections import OrderedDict

import datasets
import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset

from lightning_persample import PrivacyError, PrivateTraining

COUNT = 40
WORKERS = [0, pytest.param(1, marks=pytest.mark.slow)]


def records(count=COUNT, outlier=None):
    values = torch.rand(count, 3, generator=torch.Generator().manual_seed(0))
    values[[] if outlier is None else [outlier]] = 255
    return values


class Items(Dataset):
    """`get(self, index, record)` gives an item, and may use the other keywords, which become attributes."""

    def __init__(self, get, values=None, **state):
        self.get, self.values = get, records() if values is None else values
        vars(self).update(state)

    def __len__(self):
        return len(self.values)

    def __getitem__(self, index):
        return self.get(self, index, self.values[index])


def start(data, workers=0, collate_fn=None, **options):
    model = nn.Linear(3, 1, bias=False)
    settings = {"noise_multiplier": 0, "max_grad_norm": 1e4, "delta": 1e-5, "expected_batch_size": len(data)} | options
    return model, PrivateTraining(model, DataLoader(data, 64, num_workers=workers, collate_fn=collate_fn), **settings)


def step(model, training):
    """With the default settings, the mean of all items."""
    next(iter(training)).backward(lambda x: model(x.float()).mean())
    return model.weight.grad[0].clone()


def running_maximum(self, index, x):
    self.top = max(self.top, float(x.max()))
    return x / self.top


def maximum_by_class(self, index, x):
    self.tops[index % 10] = max(self.tops.get(index % 10, 1.0), float(x.max()))
    return x / self.tops[index % 10]


def maxima_in_place(self, index, x):
    self.tops[index % 10] = max(self.tops[index % 10], x.max())
    return x / self.tops[index % 10]


def shared_maximum(self, index, x):
    self.top.value = max(self.top.value, float(x.max()))
    return x / self.top.value


def counter(self, index, x):
    self.calls += 1
    return x * self.calls


def sometimes_mixed_with_the_last(self, index, x):
    last, self.last = self.last, index
    return (x + self.values[last]) / 2 if random.random() < 0.3 else x


def mixed_with_a_cached_item(self, index, x):
    self.cache[index] = x
    return x + torch.stack(list(self.cache.values())).mean(0)


def random_and_running(self, index, x):
    return running_maximum(self, index, x) + np.random.default_rng().random()


def in_a_closure():
    top = 1.0

    def get(self, index, x):
        nonlocal top
        top = max(top, float(x.max()))
        return x / top

    return get


DEPENDENT = {
    "running maximum": lambda values: Items(running_maximum, values, top=1.0),
    "for each class": lambda values: Items(maximum_by_class, values, tops={}),
    "in a tensor": lambda values: Items(maxima_in_place, values, tops=torch.ones(10)),
    "in a closure": lambda values: Items(in_a_closure(), values),
    "behind a Subset": lambda values: Subset(Items(running_maximum, values, top=1), range(COUNT - 1)),
    "counter": lambda values: Items(counter, values, calls=0),
    "a stream": lambda values: Items(lambda self, i, x: next(self.rows), values, rows=itertools.cycle(values)),
    "mixup": lambda values: Items(sometimes_mixed_with_the_last, values, last=0),
    "mosaic": lambda values: Items(mixed_with_a_cached_item, values, cache={}),
    "with unseeded noise": lambda values: Items(random_and_running, values, top=1.0),
}


def assert_refused_unreleased(data, words, **options):
    with pytest.raises(PrivacyError, match=words):
        model, training = start(data, **options)
        step(model, training)
    assert "training" not in locals() or (training.steps == 0 and model.weight.grad is None)


# The first item is fetched before any other, the second is among those of the checks, and the third only in the draw.
@pytest.mark.parametrize("outlier", [0, 3, 33])
@pytest.mark.parametrize("kind", DEPENDENT)
def test_items_that_depend_on_earlier_fetches_are_refused(kind, outlier):
    assert_refused_unreleased(DEPENDENT[kind](records(outlier=outlier)), "depend on what was fetched before")


@pytest.mark.slow
@pytest.mark.parametrize("outlier", [0, 33])
def test_they_are_refused_in_workers(outlier):
    assert_refused_unreleased(DEPENDENT["for each class"](records(outlier=outlier)), "fetched before", workers=1)


def test_state_outside_pythons_objects_is_refused():
    data = Items(shared_maximum, records(outlier=33), top=multiprocessing.Value("d", 1))
    assert_refused_unreleased(data, "fetched before")


def test_reading_the_ids_hides_no_state():
    data = DEPENDENT["running maximum"](records(outlier=33))
    assert_refused_unreleased(data, "through 'top'", group_by=lambda item: float(item[0]))


def test_a_refusal_stands_when_the_state_has_settled():
    model, training = start(DEPENDENT["running maximum"](records(outlier=33)))
    for _ in range(2):
        with pytest.raises(PrivacyError, match="fetched before"):
            step(model, training)


def cached(self, index, x):
    return self.cache.setdefault(index, x.clone())


def least_recently_used(self, index, x):
    self.cache[index] = self.cache.pop(index, x)
    self.hits += 1
    if len(self.cache) > 5:
        self.cache.popitem(last=False)
    return self.cache[index]


def filled_in_place(self, index, x):
    if not self.filled[index]:
        self.cache[index], self.filled[index] = x, True
    return self.cache[index]


def cached_number(self, index, x):
    if index not in self.rows:
        self.rows[index], self.scales[index] = x / 2, 2.0
    return self.rows[index] * self.scales[index]


def timed(self, index, x):
    self.seconds, self.largest = self.seconds + time.perf_counter(), max(self.largest, float(x.max()))
    return x


def cached_with_unseeded_noise(self, index, x):
    return cached(self, index, x) + 1e-7 * (np.random.default_rng().random() < 0.2)


HARMLESS = {
    "dict": lambda: Items(cached, cache={}),
    "bounded": lambda: Items(least_recently_used, cache=OrderedDict(), hits=0),
    "lru_cache": lambda: Items(lambda self, i, x: self.load(i), load=functools.cache(lambda i: records()[i])),
    "preallocated": lambda: Items(filled_in_place, cache=torch.zeros(COUNT, 3), filled=np.zeros(COUNT, bool)),
    "numbers": lambda: Items(cached_number, rows={}, scales={}),
    "statistics that no item reads": lambda: Items(timed, seconds=0.0, largest=0.0),
    "unseeded noise": lambda: Items(cached_with_unseeded_noise, cache={}),
}


@pytest.mark.parametrize("kind", HARMLESS)
def test_a_cache_is_fine(kind):
    model, training = start(HARMLESS[kind]())
    for _ in range(3):
        torch.testing.assert_close(step(model, training), records().mean(0))


def test_a_change_between_steps_is_fine():
    model, training = start(data := Items(lambda self, index, x: x * self.scale))
    for data.scale in 1.0, 2.0, 3.0:
        torch.testing.assert_close(step(model, training), data.scale * records().mean(0))


class Jitter:
    def __init__(self, generator):
        self.generator = generator

    def __call__(self, x):
        if isinstance(self.generator, torch.Generator):
            return x + torch.rand((), generator=self.generator)
        return x + self.generator.random()


def made_at_first_use(self, index, x):
    self.transform = self.transform or Jitter(np.random.default_rng(0))
    return self.transform(x)


def jittered(generator):
    return Items(lambda self, index, x: self.transforms[0](x), transforms=[Jitter(generator)])


def through_hugging_face():
    jitter = Jitter(random.Random(0))
    table = datasets.Dataset.from_dict({"x": records()})
    table = table.with_transform(lambda rows: {"x": jitter(torch.tensor(rows["x"]))})
    return Items(lambda self, index, row: row["x"], table)


AUGMENTED = {
    "random": lambda: jittered(random.Random(0)),
    "NumPy": lambda: Subset(jittered(np.random.default_rng(0)), range(COUNT)),
    "RandomState": lambda: ConcatDataset([jittered(np.random.RandomState(0))]),
    "torch": lambda: jittered(torch.Generator().manual_seed(0)),
    "made at first use": lambda: Items(made_at_first_use, transform=None),
    "Hugging Face": through_hugging_face,
}


@pytest.mark.filterwarnings("ignore:seed=")
@pytest.mark.parametrize(
    ("kind", "workers"), [*((kind, 0) for kind in AUGMENTED), pytest.param("NumPy", 1, marks=pytest.mark.slow)]
)
def test_a_generator_of_the_datasets_own_is_seeded_secretly(kind, workers):
    def mean_jitter(**options):
        return float((step(*start(AUGMENTED[kind](), workers, **options)) - records().mean(0))[0])

    means = [mean_jitter() for _ in range(3)]
    assert len(set(means)) > 1 and all(0.2 < mean < 0.8 for mean in means)
    assert mean_jitter(seed=1) == mean_jitter(seed=1)


def test_so_is_a_generator_that_is_set_between_steps():
    model, training = start(data := jittered(random.Random(0)))
    means = set()
    for _ in range(4):
        data.transforms = [Jitter(random.Random(0))]
        means.add(tuple(step(model, training).tolist()))
    assert len(means) == 4


class Repeated(Dataset):
    def __init__(self, length, record, count=COUNT, transform=lambda x: x):
        self.length, self.record, self.values, self.transform = length, record, records(count), transform

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.transform(self.values[self.record(index)])


def tenfold(**options):
    return Repeated(10 * COUNT, lambda i: i % COUNT, **options)


REPEATED = {
    "i % n": (tenfold, "i % 40"),
    "eight records": (lambda: Repeated(16, lambda i: i % 8), "i % 8"),
    "any length": (lambda: Repeated(1009, lambda i: i % 601, 601), "i % 601"),
    "a long period": (lambda: Repeated(210_003, lambda i: i % 70_001, 70_001), "i % 70001"),
    "i // k": (lambda: Repeated(3 * COUNT - 1, lambda i: i // 3), "i // 3"),
    "augmented": (lambda: tenfold(transform=lambda x: x + torch.rand(3) + np.random.rand()), "i % 40"),
    "by its own generator": (lambda: tenfold(transform=Jitter(random.Random())), "i % 40"),
    "a list": (lambda: list(records()) * 2, "i % 40"),
    "split at random": (lambda: Subset(tenfold(), torch.randperm(400)[:300].tolist()), "i % 40"),
    "one part": (lambda: ConcatDataset([records(500) + 1, Repeated(30, lambda i: i % 10)]), "i % 10"),
    "two copies": (lambda: ConcatDataset([records(), records()]), "i % 40"),
}


@pytest.mark.parametrize("kind", REPEATED)
def test_a_smaller_dataset_repeated_is_refused(kind):
    make, record = REPEATED[kind]
    assert_refused_unreleased(make(), rf"smaller dataset repeated.*group_by=\[{record} for", expected_batch_size=8)


@pytest.mark.slow
def test_repeats_are_found_in_workers():
    assert_refused_unreleased(tenfold(), "smaller dataset repeated", workers=1)


def test_copies_may_be_in_one_group_or_left_out():
    mean = records().mean(0)
    ids = [i % COUNT for i in range(400)]
    torch.testing.assert_close(step(*start(tenfold(), group_by=ids, expected_batch_size=COUNT)), mean)
    torch.testing.assert_close(step(*start(Subset(tenfold(), range(60, 100)))), mean)
    assert_refused_unreleased(tenfold(), "repeated", group_by=[i // 10 for i in range(400)], expected_batch_size=4)


@pytest.mark.parametrize(
    "record",
    [lambda i: i % 7, lambda i: 0, lambda i: int(i**0.5), lambda i: random.Random(i).randrange(9)],
    ids=["seven records", "one record", "a sorted table", "few values"],
)
def test_equal_items_alone_are_no_repeat(record):
    expected = records()[[record(i) for i in range(400)]].mean(0)
    torch.testing.assert_close(step(*start(Repeated(400, record))), expected)


def test_images_are_told_apart_by_their_pixels():
    data = [(Image.new("RGB", (1, 1), (i, 0, 0)), i % 10) for i in range(COUNT)]

    def collate(items):
        return torch.tensor([image.getpixel((0, 0)) for image, _ in items])

    torch.testing.assert_close(step(*start(data, collate_fn=collate)), torch.tensor([19.5, 0, 0]))


@pytest.mark.parametrize("workers", WORKERS)
@pytest.mark.parametrize("wrap", [lambda data: data, lambda data: Subset(Subset(data, range(COUNT)), range(COUNT))])
def test_getitems_gets_one_unit_a_call(wrap, workers):
    def scaled(rows):
        return {"x": (x := torch.tensor(rows["x"])) / x.max()}

    def collate(rows):
        return torch.stack([row["x"] for row in rows])

    values = records(outlier=3)
    data = wrap(datasets.Dataset.from_dict({"x": values}).with_transform(scaled))
    for size, options in (1, {}), (4, {"group_by": [i // 4 for i in range(COUNT)], "expected_batch_size": COUNT // 4}):
        units = values.view(-1, size, 3)
        expected = (units / units.amax((1, 2), keepdim=True)).mean((0, 1))
        torch.testing.assert_close(step(*start(data, workers, collate, **options)), expected)


@pytest.mark.parametrize("workers", WORKERS)
def test_a_fetch_that_fails_is_a_spent_step_and_the_next_goes_on(workers):
    def get(self, index, x):
        if index == 33 and self.broken.value:
            raise OSError("a bad file")
        return x

    model, training = start(data := Items(get, broken=multiprocessing.Value("b", 0)), workers)
    step(model, training)
    data.broken.value = 1
    draw = next(iter(training))
    with pytest.raises(OSError, match="a bad file"):
        draw.backward(lambda x: model(x).mean())
    data.broken.value = 0
    torch.testing.assert_close(step(model, training), records().mean(0))
    assert training.steps == 3
