"""Folders of images."""

import re
import shutil
import struct

import numpy as np
import pytest
import torch
from PIL import Image

from zoracle.client.data import DataOptions, as_rows
from zoracle.core.description import Description, Input
from zoracle.protos import errors

RGB = np.random.default_rng(0).integers(0, 256, (8, 12, 3), np.uint8)
GREY = RGB[..., 0]


def read(root, shape=(8, 12, 3), count=2, **options):
    model = Description("m", "v", (Input("in", "float32", shape),), (count,), count, ("cross_entropy",))
    return as_rows(root, model, DataOptions(**options))


def everything(rows):
    return rows.take(torch.arange(len(rows)))


def save(path, image=RGB, **arguments):
    path.parent.mkdir(parents=True, exist_ok=True)
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(path, **arguments)


def lay_out(root, names):
    for name in names:
        save(root / name / "a.png")
    return root


def test_every_kind_of_image_loads_as_a_viewer_shows_it(tmp_path):
    turned = Image.Exif()
    turned[0x0112] = 6
    rgba = Image.fromarray(np.dstack([RGB, GREY[::-1]]))
    palette = Image.fromarray(RGB).quantize(16)
    cases = {
        "0.PNG": (RGB, {}, RGB),
        "1.png": (GREY, {}, np.dstack([GREY] * 3)),
        "2.png": (GREY.astype(np.uint16) * 257, {}, np.dstack([GREY] * 3)),
        "3.png": (rgba, {}, Image.alpha_composite(Image.new("RGBA", rgba.size, "white"), rgba).convert("RGB")),
        "4.png": (np.rot90(RGB), {"exif": turned}, RGB),
        "5.gif": (palette, {}, palette.convert("RGB")),
        "6.tiff": (Image.fromarray(RGB).convert("CMYK"), {}, RGB),
        "7.JPG": (np.full((90, 70, 3), 77, np.uint8), {}, np.full_like(RGB, 77)),
        "8.tiff": (np.rot90(RGB), {"exif": turned}, RGB),
        "9.jp2": (RGB, {}, RGB),
        "9.jpe": (np.full_like(RGB, 88), {}, np.full_like(RGB, 88)),
        "9.mpo": (np.full_like(RGB, 99), {}, np.full_like(RGB, 99)),
        "9.pcx": (RGB, {}, RGB),
        "9.tga": (RGB, {}, RGB),
        # In these, 0 is white. Pillow turns 8 bits round as it writes them, and leaves deeper values alone.
        "a.tif": (GREY, {"tiffinfo": {262: 0}}, np.dstack([GREY] * 3)),
        "b.tif": (GREY.astype(np.uint16) * 257, {"tiffinfo": {262: 0}}, 255 - np.dstack([GREY] * 3)),
        "c.tif": (GREY.astype(np.float32) / 255, {"tiffinfo": {262: 0}}, 255 - np.dstack([GREY] * 3)),
        "deeper/9.bmp": (GREY > 99, {}, np.dstack([GREY > 99] * 3) * 255),
    }
    for name, (image, arguments, _) in cases.items():
        save(tmp_path / "1" / name, image, **arguments)
    for stray in ("README.md", "1/Thumbs.db", "1/._0.png", ".cache/a.png", "__MACOSX/1/a.png", "notes/a.pdf"):
        (tmp_path / stray).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / stray).write_text("stray")
    with pytest.warns(match=f"passed over 3 of its {len(cases) + 3} files"):
        inputs, targets = everything(read(tmp_path))
    assert targets.tolist() == [1] * len(cases)
    for found, (name, (_, _, expected)) in zip(inputs["in"], cases.items(), strict=True):
        np.testing.assert_allclose(found * 255, expected, atol=1, err_msg=name)


@pytest.mark.parametrize(
    ("names", "classes", "option", "expected"),
    [
        ([str(i) for i in range(11)], 11, None, [0, 1, 10, *range(2, 10)]),
        (["03", "07"], 10, None, [3, 7]),
        (["cat", "dog"], 2, None, [0, 1]),
        (["cat", "dog"], 3, "dog, bird, cat", [2, 0]),
        (["1", "2"], 2, "1,2", [0, 1]),
        (["c10", "c2"], 2, "sorted", [0, 1]),
    ],
)
def test_class_order(tmp_path, names, classes, option, expected):
    rows = read(lay_out(tmp_path, names), count=classes, classes=option)
    assert everything(rows).targets.tolist() == expected


@pytest.mark.parametrize("names", [["cat"], ["1", "2"], ["c10", "c2"], ["Zebra", "ant"], ["train", "val"], ["0", "b"]])
def test_classes_in_doubt_name_the_option(tmp_path, names):
    with pytest.raises(errors.InvalidArgument, match="--classes"):
        read(lay_out(tmp_path, names))


def test_a_tiff_of_twelve_bits_reaches_white(tmp_path):
    save(tmp_path / "a.tif", np.full((8, 12), 65535, np.uint16))
    sixteen, twelve = (struct.pack("<HHII", 258, 3, 1, bits) for bits in (16, 12))
    (tmp_path / "a.tif").write_bytes((tmp_path / "a.tif").read_bytes().replace(sixteen, twelve))
    assert everything(read(tmp_path)).inputs["in"].unique().tolist() == [1]


def test_images_beside_class_folders_are_refused_until_an_option_settles_them(tmp_path):
    for number in range(20):
        save(lay_out(tmp_path, "0") / f"{number}.png")
    with pytest.raises(errors.BadFile, match=r"images of no class: '0\.png'.* and 8 more"):
        read(tmp_path)
    assert (len(read(tmp_path, label="none")), len(read(tmp_path, ignore="0"))) == (21, 20)


@pytest.mark.parametrize("stray", ["unsorted", "_unlabelled", "misc", "test", "cat copy", "new folder (2)"])
def test_a_folder_that_is_no_class_does_not_shift_the_labels(tmp_path, stray):
    lay_out(tmp_path, ["cat", "zebra", stray])
    with pytest.raises(errors.WrongLabel, match=re.escape(f"{stray!r}, which may be none")):
        read(tmp_path, count=3)
    assert everything(read(tmp_path, count=3, classes="cat,dog,zebra", ignore=stray)).targets.tolist() == [0, 2]
    assert everything(read(tmp_path, count=3, classes="sorted")).targets.tolist() == [0, 1, 2]


def test_confirming_an_odd_class_leaves_a_run_its_data(tmp_path, monkeypatch):
    lay_out(tmp_path, ["cat", "dog", "misc"])
    confirmed = read(tmp_path, count=3, classes="sorted").fingerprint
    monkeypatch.setattr("zoracle.client.data.folders._NO_CLASS", re.compile("nothing"))
    assert read(tmp_path, count=3).fingerprint == confirmed


def test_joined_folders_must_agree_on_classes(tmp_path):
    folders = [lay_out(tmp_path / "a", ["cat", "dog"]), lay_out(tmp_path / "b", ["ant", "cat"])]
    with pytest.raises(errors.InvalidArgument, match="--classes"):
        read(folders)
    (tmp_path / "names.txt").write_text("dog\ncat\nant\n")
    rows = read(folders, count=3, classes=str(tmp_path / "names.txt"))
    assert everything(rows).targets.tolist() == [1, 0, 2, 1]


def test_mixed_sizes_for_a_model_of_any_size(tmp_path):
    save(tmp_path / "a.png")
    save(tmp_path / "b.png", RGB[:, :9])
    with pytest.raises(errors.WrongShape, match=r"b\.png.*--size"):
        read(tmp_path, shape=(3, -1, -1))
    inputs, targets = everything(read(tmp_path, shape=(3, -1, -1), size="8x9"))
    assert targets is None
    np.testing.assert_allclose(inputs["in"][1], RGB[:, :9].transpose(2, 0, 1) / 255, atol=1e-6)


def test_broken_and_empty(tmp_path):
    with pytest.raises(errors.EmptyBatch):
        read(tmp_path)
    (lay_out(tmp_path, "01") / "1" / "broken.jpg").write_text("not found")
    with pytest.raises(errors.BadFile, match=r"broken\.jpg"):
        read(tmp_path)


@pytest.mark.parametrize("suffix", ["jpg", "png"])
def test_a_file_that_is_cut_off_is_refused_at_once_and_one_with_more_at_its_end_is_not(suffix, tmp_path):
    photo = np.random.default_rng(0).integers(0, 256, (64, 96, 3), np.uint8)
    for name in "abc":
        save(tmp_path / "0" / f"{name}.{suffix}", photo)
    whole = (middle := tmp_path / "0" / f"b.{suffix}").read_bytes()
    middle.write_bytes(whole + b"from the camera")
    assert len(read(tmp_path)) == 3
    middle.write_bytes(whole[: len(whole) // 2])
    with pytest.raises(errors.BadFile, match=rf"b\.{suffix}"):
        read(tmp_path)


def test_fingerprint_survives_a_copy_but_not_an_edit(tmp_path):
    save(tmp_path / "a" / "0" / "a.bmp")
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    assert read(tmp_path / "a").fingerprint == read(tmp_path / "b").fingerprint
    save(tmp_path / "b" / "0" / "a.bmp", RGB[::-1])
    assert read(tmp_path / "a").fingerprint != read(tmp_path / "b").fingerprint
