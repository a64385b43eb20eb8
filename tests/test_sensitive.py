"""One subject reaches one teacher, in every form of data that `train_teachers` takes. The other forms are refused."""

import contextlib
import hashlib
import itertools
import json
import random
import shutil
import struct
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
import pandas as pd
import pytest
import torch
from PIL import Image
from support import seeded
from torch import nn
from torch.utils import data as torch_data
from torch.utils.data import DataLoader

from zoracle.client import DataOptions, train_teachers
from zoracle.client.data import as_rows
from zoracle.client.local.public import classifier
from zoracle.client.teachers import dp_sgd, shard_of, writing
from zoracle.core import private_noise
from zoracle.core.description import Input
from zoracle.oracle import create_data_set
from zoracle.protos import errors

K = 6
LINEAR = seeded(lambda: nn.Linear(64, 3))


@dataclass
class People:
    """Row i has the grey image `x[i]`, of 8×8 bytes, and belongs to the person `who[i]`."""

    x: np.ndarray
    y: np.ndarray
    who: np.ndarray
    scan: np.ndarray

    @staticmethod
    def drawn(seed, rows=48, people=24):
        generator = np.random.default_rng(seed)
        x = generator.integers(256, size=(rows, 8, 8), dtype=np.uint8)
        who = generator.permutation(np.concatenate([np.arange(people), generator.integers(people, size=rows - people)]))
        return People(x, generator.integers(3, size=rows), who + 1, np.arange(rows))

    def without(self, person):
        return People(*(field[self.who != person] for field in vars(self).values()))

    @property
    def ids(self):
        """Each person's id is spelt in several ways."""
        return [
            ("P{}", "p-{:03}", " P {}")[scan % 3].format(who) for who, scan in zip(self.who, self.scan, strict=True)
        ]

    @property
    def floats(self):
        return self.x.reshape(-1, 64).astype(np.float32) / 255


PUBLIC = People.drawn(1000)
PEOPLE = People.drawn(0)


class Records(torch_data.Dataset):
    def __init__(self, people, item):
        self.people, self.item = people, item

    def __len__(self):
        return len(self.people.x)

    def __getitem__(self, row):
        return self.item(self.people, row)


def plain(people, row):
    return people.floats[row], people.y[row]


def augmented(people, row):
    return people.floats[row] + torch.rand(64).numpy() + np.random.rand() + random.random(), people.y[row]


def mixed_up(people, row):
    return (people.floats[row] + random.choice(people.floats)) / 2, people.y[row]


def keyed(people, row):
    return {"image": Image.fromarray(people.x[row]), "label": people.y[row], "patient": people.ids[row]}


def in_one_buffer(people, row, buffer=np.empty(64, np.float32)):  # noqa: B008
    buffer[:] = people.floats[row]
    return buffer, people.y[row]


def rows_in_a_list(people, _):
    """The first person's images are floats from 0 to 1, and all others are bytes."""
    rows = [x / 255 if who == 1 else x for x, who in zip(people.x, people.who, strict=True)]
    return (rows, people.y.tolist()), people.ids


def archive(people, folder, name="s.npz", rows=slice(None)):
    np.savez(folder / name, x=people.x[rows], y=people.y[rows], patient=people.ids[rows])
    return folder / name


def table(people, folder, ids=True, **style):
    frame = pd.DataFrame(people.floats).add_prefix("c").assign(label=people.y)
    (frame.assign(patient=people.ids) if ids else frame).to_csv(folder / "s.csv", index=False, **style)
    return folder / "s.csv"


def listed(people, path):
    path.write_text("\n".join(people.ids)) if path.suffix == ".txt" else np.save(path, people.ids)
    return path


def images(people, folder):
    for x, y, subject, scan in zip(people.x, people.y, people.ids, people.scan, strict=True):
        (folder / str(y)).mkdir(exist_ok=True)
        # They have to be made grey and smaller.
        Image.fromarray(x).convert("RGB").resize((11 + scan % 2, 11)).save(folder / str(y) / f"{subject}_{scan}.png")
    return folder


def mnist(people, folder):
    (raw := folder.parent / "MNIST" / "raw").mkdir(parents=True, exist_ok=True)
    for split in ("train", "t10k"):
        (raw / f"{split}-images-idx3-ubyte").write_bytes(struct.pack(">4I", 2051, *people.x.shape) + people.x.tobytes())
        (raw / f"{split}-labels-idx1-ubyte").write_bytes(struct.pack(">2I", 2049, len(people.y)) + bytes([*people.y]))
    return "torchvision:MNIST"


def colour(people):
    return np.stack([people.x, people.x[:, ::-1], people.x[:, :, ::-1]], 3).repeat(2, 1)


# Each gives the sensitive data and its subjects. Under each-row, every person has one row.
FORMS = {
    "arrays": lambda p, _: ((p.x, p.y), np.array(p.ids)),
    "tensors": lambda p, _: (torch_data.TensorDataset(torch.tensor(p.floats), torch.tensor(p.y)), torch.tensor(p.who)),
    "pandas": lambda p, _: ((pd.DataFrame(p.floats).astype(object), pd.Series(p.y)), pd.Series(p.ids)),
    "a dict of arrays": lambda p, _: ({"x": p.x, "y": p.y, "patient": p.ids}, "patient"),
    "rows in a list": rows_in_a_list,
    "long ids": lambda p, _: ((p.x, p.y), [7.0 if who == 1 else 2**60 + int(who) for who in p.who]),
    "a list of items": lambda p, _: ([(Image.fromarray(x), y) for x, y in zip(p.x, p.y, strict=True)], p.ids),
    "a Dataset": lambda p, _: (Records(p, plain), p.ids),
    "a Dataset of dicts": lambda p, _: (Records(p, keyed), "patient"),
    "a Dataset with one buffer": lambda p, _: (Records(p, in_one_buffer), p.ids),
    "a DataLoader": lambda p, _: (DataLoader(Records(p, plain), 5, shuffle=True, num_workers=1), p.ids),
    "archives": lambda p, f: ([archive(p, f, "a.npz", slice(20)), archive(p, f, "b.npz", slice(20, None))], "patient"),
    "a table and ids.npy": lambda p, f: (table(p, f, ids=False), listed(p, f / "ids.npy")),
    "a table": lambda p, f: (table(p, f, sep=";", decimal=","), "patient"),
    "a folder": lambda p, f: (images(p, f), "name:(.+)_"),
    "torchvision and ids.txt": lambda p, f: (mnist(p, f), listed(p, f / "ids.txt")),
    "each-row of arrays": lambda p, _: ((colour(p), p.y), "each-row"),
    "each-row of a Dataset": lambda p, _: (Records(p, plain), "each-row"),
    "each-row of a table": lambda p, f: (table(p, f, ids=False), "each-row"),
    "each-row of a folder": lambda p, f: (images(p, f), "each-row"),
}
EXPORTED = {}


class Measured(Exception):
    pass


@pytest.fixture
def train(tmp_path, monkeypatch):
    """`train_teachers`, with a fixed shard key. Files are only compared, so heads share one slow export."""
    with monkeypatch.context() as patch:
        patch.setattr("secrets.token_bytes", lambda count: hashlib.shake_256(b"key").digest(count))
        data_set = create_data_set("d", tmp_path / "ledger", epsilon=1e4)
    export, runs = writing.to_onnx, itertools.count()

    def exported(module, x):
        key = tuple(name for name, weight in module.named_parameters() if weight.requires_grad)
        if key not in EXPORTED:
            EXPORTED[key] = ir.serde.serialize_model(export(module, x))
        return ir.serde.deserialize_model(EXPORTED[key])

    def train(sensitive, subjects, public=(PUBLIC.floats, PUBLIC.y), **settings):
        given = {"data_set": data_set, "classes": 3, "epochs": 1, "options": DataOptions(root=str(tmp_path))}
        return train_teachers(public, sensitive, tmp_path / f"t{next(runs)}", subjects=subjects, **given | settings)

    monkeypatch.setattr(writing, "to_onnx", exported)
    train.data_set = data_set
    return train


def teachers_of(made):
    return [file["sha256"] for file in json.loads(made.config.with_name("manifest.json").read_text())["teachers"]]


def first_sum(train, *data, **settings):
    """The integers that DP-SGD hands to the noise in its first step, in units of their stated sensitivity."""

    def caught(total, mu):
        raise Measured(total / private_noise.SENSITIVITY)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Measured) as measured:
        patch.setattr(private_noise, "noised", caught)
        train(*data, dp_sgd_epsilon=1.0, **settings)
    return measured.value.args[0]


@pytest.mark.parametrize("form", FORMS)
def test_removing_a_subject_changes_one_teacher_and_keeps_dp_sgd_within_its_bound(form, train, tmp_path, sized):
    for seed in range(sized(1, 6)):
        people = People.drawn(seed, people=48 if form.startswith("each-row") else 24)
        # The first person, whom some forms set apart, comes first, so that every other row moves up.
        people.who = np.where(people.who == people.who[0], 1, np.where(people.who == 1, people.who[0], people.who))
        gone = random.Random(seed).choice(people.who) if seed % 2 else 1
        # The default architecture fits an embedding each time, which is most of the work.
        settings = {} if seed or form in ("arrays", "a folder") else {"architecture": LINEAR}
        found = []
        for name, some in (("all", people), ("fewer", people.without(gone))):
            (folder := tmp_path / f"{name}-{seed}").mkdir()
            data = FORMS[form](some, folder)
            made = train(*data, teachers=K, **settings)
            assert (made.rows, made.subjects) == (len(some.x), len(set(some.who)))
            found.append((teachers_of(made), first_sum(train, *data, **settings)))
        (before, whole), (after, fewer) = found
        assert sum(one != other for one, other in zip(before, after, strict=True)) == 1
        assert 0 < np.linalg.norm(whole - fewer) <= 1


def test_a_row_reaches_the_teacher_of_its_own_id(train, tmp_path):
    """Reading it from a folder, whose order is not that of the rows, must not part it from its id."""
    made = []
    for name, people in (("all", PEOPLE), ("fewer", PEOPLE.without(5))):
        (tmp_path / name).mkdir()
        made.append(teachers_of(train(images(people, tmp_path / name), "name:(.+)_", teachers=K)))
    assert [k for k in range(K) if made[0][k] != made[1][k]] == [shard_of("P5", train.data_set.shard_key, K)]
    for subjects, message in ((PEOPLE.ids, "no order"), (r"name:p-(\d+)", "holds no subject"), ("name:(", "not a reg")):
        with pytest.raises(errors.InvalidArgument, match=message):
            train(tmp_path / "all", subjects)


class Stream(torch_data.IterableDataset):
    def __iter__(self):
        return (augmented(PEOPLE, row) for row in range(48))


def standardised(items):
    x, y = torch_data.default_collate(items)
    return (x - x.mean(0)) / x.std(0), y


def with_own_generator(chance):
    generator = np.random.default_rng(0)
    return Records(PEOPLE, lambda p, row: (p.floats[row] + (generator.random() < chance), p.y[row]))


RECORDS = Records(PEOPLE, plain)
REFUSED = {
    "stream": (lambda: Stream(), "in a stream"),
    "generator": (lambda: iter(Stream()), "in a stream"),
    "loader of a stream": (lambda: DataLoader(Stream(), 8), "as a stream"),
    "distributed": (lambda: DataLoader(RECORDS, 8, sampler=torch_data.DistributedSampler(RECORDS, 1, 0)), "sampler"),
    "subset": (lambda: DataLoader(RECORDS, 8, sampler=torch_data.SubsetRandomSampler(range(47, -1, -1))), "sampler"),
    "batches": (lambda: DataLoader(RECORDS, batch_sampler=[range(24, 48), range(24)]), "sampler"),
    "no batches": (lambda: DataLoader(RECORDS, None), "batches of its own"),
    "workers": (lambda: DataLoader(RECORDS, 8, True, num_workers=1, worker_init_fn=random.seed), "worker_init_fn"),
    "collate_fn": (lambda: DataLoader(RECORDS, 8, collate_fn=standardised), "collate_fn"),
    "random transforms": (lambda: Records(PEOPLE, augmented), "differs when it is read again"),
    "mixup": (lambda: DataLoader(Records(PEOPLE, mixed_up), 8), "differs when it is read again"),
    "own generator": (lambda: with_own_generator(0.05), "differs when it is read again"),
    "rows": (lambda: as_rows(Stream(), classifier(Input("x", "float32", (64,)), 3)), "read already"),
}


@pytest.mark.parametrize("form", REFUSED)
def test_a_form_in_which_a_row_may_depend_on_others_is_refused(form, train, tmp_path):
    make, message = REFUSED[form]
    with pytest.raises(errors.InvalidArgument, match=message):
        train(make(), PEOPLE.ids, teachers=K)
    assert not list(tmp_path.glob("t*"))


def test_a_table_is_read_by_its_header_and_not_by_how_full_other_rows_are(train, tmp_path):
    """Two files are held to the public columns as one is, and a sparse first row is not dropped as a title."""
    (public := tmp_path / "public").mkdir()
    frame = pd.read_csv(table(PEOPLE, tmp_path)).iloc[:, ::-1]
    for name, part in (("a.csv", frame[:20]), ("b.csv", frame[20:])):
        part.to_csv(tmp_path / name, index=False)
    with pytest.raises(errors.InvalidArgument, match="has the features 'c63'"):
        train([tmp_path / "a.csv", tmp_path / "b.csv"], "patient", public=table(PUBLIC, public, ids=False))
    (tmp_path / "bare.csv").write_text(
        "\n".join(["a,1,c,c,,,,,,,0", *(f"b,{row},c,c,c,c,c,c,c,c,1" for row in range(9))])
    )
    (tmp_path / "known.csv").write_text("\n".join(f"b,{row}.5,c,c,c,c,c,c,c,c,1" for row in range(9)))
    options = DataOptions(features="2", label="11", header=False)
    with pytest.raises(errors.BadFile, match="start on line 2"):
        train(tmp_path / "bare.csv", "each-row", public=tmp_path / "known.csv", options=options)


class Scaled(nn.Module):
    """It mixes a batch only where that holds a value above 1, as no public row does."""

    def forward(self, x):
        return x / x.max().clamp(min=1)


class Branching(nn.Module):
    """The same, in a way that `torch.vmap` cannot run."""

    def forward(self, x):
        return x if torch.compiler.is_exporting() else x / max(1.0, float(x.max()))


class Centred(nn.Module):
    def forward(self, x):
        return x - x.mean(0)


class Running(nn.Module):
    """It remembers the largest value that it has seen."""

    largest = 1.0

    def forward(self, x):
        if not torch.compiler.is_exporting():
            self.largest = max(self.largest, float(x.max()))
        return x / self.largest


@pytest.mark.parametrize("trunk", [Scaled, Branching, Centred, Running])
def test_a_trunk_cannot_carry_one_subjects_rows_to_another(trunk, train):
    bright = PEOPLE.floats * np.where(PEOPLE.who == 5, 50, 1)[:, None], PEOPLE.y
    fewer = PEOPLE.without(5)
    settings = {"trunk": trunk(), "architecture": LINEAR}
    both = (bright, PEOPLE.ids), ((fewer.floats, fewer.y), fewer.ids)

    def refused(**messages):
        message = messages.get(trunk.__name__)
        return pytest.raises(errors.InvalidArgument, match=message) if message else contextlib.nullcontext()

    with refused(Running="keeps state"):
        before, after = (teachers_of(train(*data, teachers=K, **settings)) for data in both)
        assert sum(one != other for one, other in zip(before, after, strict=True)) == 1
    with refused(Running="keeps state", Centred="rest of its batch"):
        whole, part = (first_sum(train, *data, **settings) for data in both)
        assert 0 < np.linalg.norm(whole - part) <= 1


def test_a_trunk_gives_each_row_the_features_that_it_would_alone():
    trunk = seeded(lambda: nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), Scaled(), nn.Flatten())).eval()
    x = seeded(lambda: torch.randn(9, 1, 8, 8))
    expected = torch.cat([trunk(row[None]) for row in 9 * x])
    torch.testing.assert_close(dp_sgd.row_by_row(trunk, x / 99)(9 * x), expected)


def test_the_same_file_or_the_same_rows_cannot_be_public_and_sensitive(train, tmp_path):
    file = archive(PEOPLE, tmp_path)
    (tmp_path / "link.npz").symlink_to(file)
    (tmp_path / "scans").mkdir()
    folder = images(PEOPLE, tmp_path / "scans")
    one_image = np.concatenate([PUBLIC.x, PEOPLE.x[7:8]]), np.append(PUBLIC.y, -1)
    for public, sensitive, settings, message in [
        (file, file, {}, "same data"),
        (tmp_path / "link.npz", [str(file)], {}, "hold the same rows"),
        (folder / "0", folder, {}, "hold the same rows"),
        ((PUBLIC.x, PUBLIC.y), [file, tmp_path / "link.npz"], {}, "each row once"),
        (shutil.copy(file, tmp_path / "copy.npz"), file, {}, "in the public data too"),
        (one_image, file, {"teachers": K}, "row 7 is in the public data too"),
        (one_image, file, {"dp_sgd_epsilon": 1.0}, "row 7 is in the public data too"),
    ]:
        with pytest.raises(errors.InvalidArgument, match=message):
            train(sensitive, "patient", public=public, input_shape=[64], **settings)
    assert not list(tmp_path.glob("t*"))


@pytest.mark.parametrize("levels", [2, 8, 1000])
def test_rows_of_a_table_may_be_equal_by_chance_but_not_by_copying(levels, train):
    generator = np.random.default_rng(0)
    x, y = generator.integers(levels, size=(900, 4)).astype(np.float32), generator.integers(3, size=900)
    public, settings = (x[:300], y[:300]), {"teachers": 2, "architecture": seeded(lambda: nn.Linear(4, 3))}
    assert train((x[300:], y[300:]), "each-row", public=public, **settings).subjects == 600
    # Where all people share 16 rows, only a whole copy can be told.
    copied = slice(300) if levels == 2 else slice(150, None)
    with pytest.raises(errors.InvalidArgument, match="in the public data too"):
        train((x[copied], y[copied]), "each-row", public=public, **settings)
