"""Data sets, loaders and torchvision's names."""

import struct

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn.utils.rnn import pad_sequence
from torch.utils import data

from zoracle.client.data import DataOptions, as_rows
from zoracle.core.description import Description, Input
from zoracle.protos import errors

PIXELS = np.random.default_rng(0).integers(0, 256, (50, 8, 8), np.uint8)
X, Y = torch.tensor(PIXELS)[:, None] / 255, torch.arange(50) % 10
MODEL = Description("m", "v", (Input("in", "float32", (1, 8, 8)),), (10,), 10, ("cross_entropy",))


class Items(data.Dataset):
    def __init__(self, item, size=50):
        self.item, self.size = item, size

    def __len__(self):
        return self.size

    def __getitem__(self, i):
        return self.item(i)


class Stream(data.IterableDataset):
    def __iter__(self):
        worker = data.get_worker_info()
        for i in range(worker.id, 50, worker.num_workers) if worker else range(50):
            yield PIXELS[i], int(Y[i])


def pair(i):
    return X[i], Y[i]


def holds(rows, expected):
    """Whether the rows, taken backwards, are these rows of X and Y."""
    inputs, targets = rows.take(torch.arange(len(rows)).flip(0))
    expected = list(expected)[::-1]
    return torch.equal(inputs["in"], X[expected]) and torch.equal(targets, Y[expected])


@pytest.mark.parametrize(
    "dataset",
    [
        Items(pair),
        Items(lambda i: (Image.fromarray(PIXELS[i]), int(Y[i]))),
        Items(lambda i: {"image": Image.fromarray(PIXELS[i]), "label": int(Y[i]), "file": "a.png"}),
        Items(lambda i: ({"in": PIXELS[i]}, "abcdefghij"[Y[i]])),
        data.TensorDataset(X, Y),
        [pair(i) for i in range(50)],
        Stream(),
        data.DataLoader(Items(pair), batch_size=7, shuffle=True, drop_last=True, num_workers=1),
        data.DataLoader(Stream(), batch_size=7),
        data.DataLoader(Stream(), batch_size=7, collate_fn=lambda items: data.default_collate(items)),
        data.DataLoader(Items(lambda i: pair(slice(10 * i, 10 * i + 10)), 5), batch_size=None),
    ],
)
def test_forms(dataset):
    assert holds(as_rows(dataset, MODEL), range(50))


@pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*fork")
def test_workers_shard_a_stream():
    rows = as_rows(data.DataLoader(Stream(), batch_size=25, num_workers=2), MODEL)
    assert holds(rows, [*range(0, 50, 2), *range(1, 50, 2)])


@pytest.mark.parametrize(
    "arguments",
    [
        {"sampler": data.SubsetRandomSampler([3, 9, 20])},
        {"sampler": [3, 9, 20], "batch_size": 2},
        {"batch_sampler": [[3, 9], [20]]},
        {"sampler": data.WeightedRandomSampler([float(i in (3, 9, 20)) for i in range(50)], 99)},
    ],
)
def test_a_samplers_subset(arguments):
    assert holds(as_rows(data.DataLoader(Items(pair), **arguments), MODEL), [3, 9, 20])


def test_a_collate_fn_pads_what_is_taken():
    def collate(items):
        ids = pad_sequence([ids for ids, _ in items], batch_first=True)
        return {"ids": ids, "mask": ids > 0, "labels": torch.tensor([label for _, label in items])}

    text = Description("m", "v", (Input("ids", "int64", (-1,)), Input("mask", "int64", (-1,))), (2,), 2, ("margin",))
    loader = data.DataLoader(Items(lambda i: (torch.arange(1, i + 2), i % 2)), batch_size=4, collate_fn=collate)
    inputs, targets = as_rows(loader, text).take(torch.tensor([2, 1]))
    assert inputs["ids"].tolist() == [[1, 2, 3], [1, 2, 0]]
    assert inputs["mask"].tolist() == [[1, 1, 1], [1, 1, 0]]
    assert targets.tolist() == [0, 1]


def test_labels_at_hand_are_checked_without_reading_every_item():
    seen = []
    dataset = Items(lambda i: seen.append(i) or (X[0], dataset.targets[i]), 10_000)
    dataset.targets = [0] * 10_000
    dataset.targets[4321] = 10
    with pytest.raises(errors.WrongLabel, match="row 4320 has the label 10"):
        as_rows(data.Subset(dataset, range(1, 9000)), MODEL)
    assert len(seen) < 100


def test_labels_at_hand_may_differ_from_the_items():
    dataset = Items(pair)
    dataset.targets = Y + 100
    assert holds(as_rows(dataset, MODEL), range(50))


def test_bad_items_name_their_row():
    with pytest.raises(errors.NotFinite, match="row 49"):
        as_rows(Items(lambda i: (X[i] / (i != 49), 0)), MODEL)
    with pytest.raises(errors.WrongLabel, match="row 41"):
        as_rows(iter([(X[i], 10 * (i == 41)) for i in range(50)]), MODEL)
    for empty in (Items(pair, 0), iter([])):
        with pytest.raises(errors.EmptyBatch):
            as_rows(empty, MODEL)


def test_random_transforms_stay_random_and_leave_the_fingerprint_alone():
    dataset = Items(lambda i: (X[i] + torch.randn(1) + np.random.rand(), 0))
    state = torch.get_rng_state()
    rows = as_rows(dataset, MODEL)
    assert torch.equal(state, torch.get_rng_state())
    assert not torch.equal(*rows.take(torch.tensor([0, 0])).inputs["in"])
    assert rows.fingerprint == as_rows(dataset, MODEL).fingerprint != as_rows(Items(pair), MODEL).fingerprint


def test_a_stream_is_scaled_once():
    assert holds(as_rows(Stream(), MODEL, DataOptions(scale=255)), range(50))


@pytest.mark.parametrize(("name", "expected"), [("MNIST", range(40)), ("mnist:test", range(40, 50))])
def test_torchvision_by_name(tmp_path, name, expected):
    (raw := tmp_path / "MNIST" / "raw").mkdir(parents=True)
    for prefix, part in (("train", slice(40)), ("t10k", slice(40, 50))):
        rows = len(Y[part])
        (raw / f"{prefix}-images-idx3-ubyte").write_bytes(struct.pack(">4i", 2051, rows, 8, 8) + PIXELS[part].tobytes())
        (raw / f"{prefix}-labels-idx1-ubyte").write_bytes(struct.pack(">2i", 2049, rows) + bytes(Y[part].tolist()))
    assert holds(as_rows(f"torchvision:{name}", MODEL, DataOptions(root=str(tmp_path))), expected)


def test_torchvision_with_a_split_and_images_in_files(tmp_path):
    for label, name in enumerate(["n01440764", "n02102040"]):
        (folder := tmp_path / "imagenette2" / "val" / name).mkdir(parents=True)
        Image.new("RGB", (20, 30), (51 * label,) * 3).save(folder / "a.jpeg")
    rows = as_rows("torchvision:Imagenette:val", MODEL, DataOptions(root=str(tmp_path)))
    inputs, targets = rows.take(torch.tensor([1, 0]))
    torch.testing.assert_close(inputs["in"].mean((1, 2, 3)), torch.tensor([0.2, 0]))
    assert targets.tolist() == [1, 0]


@pytest.mark.parametrize(("name", "message"), [("CIFAR10", "--root"), ("CIFAR1", "CIFAR10"), ("MNIST:val", "test")])
def test_torchvision_mistakes(tmp_path, name, message):
    with pytest.raises(errors.InvalidArgument, match=message):
        as_rows(f"torchvision:{name}", MODEL, DataOptions(root=str(tmp_path)))
