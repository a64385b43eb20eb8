"""When two ids are one person's, and what is no id at all."""

import hashlib
import hmac
import math
import uuid

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from zoracle.client.teachers import shard_of
from zoracle.client.teachers.subjects import canonical_ids
from zoracle.protos.errors import InvalidArgument


def shard(subject):
    return shard_of(subject, b"key", 10**15)


def test_shards_are_even_and_keyed_and_plain_ids_keep_those_of_the_first_release():
    counts = np.bincount([shard_of(n, b"key", 10) for n in range(10_000)])
    assert 880 < counts.min() <= counts.max() < 1120
    for subject, text in (("Ada", b"ada"), (1070, b"1070"), ("P70", b"p70")):
        assert shard(subject) == int(hmac.new(b"key", text, "sha256").hexdigest(), 16) % 10**15
    assert shard(7) != shard_of(7, b"other", 10**15)


@pytest.mark.parametrize(
    "spellings",
    [
        (7, 7.0, "007", " 7 ", b"7", "+7", "7,0", "7.00", "'7'", "7.000000000000000000e+00", "٧", "７"),
        (7, np.int64(7), np.float32(7), torch.tensor(7), np.array(7), np.str_("7")),
        ("P007", "P7", "p-07", "P 7", "P_0007"),
        ("123-45-6789", "123456789", "123 45 6789", "123–45–6789", "123.456.789", 123456789.0),
        ("012-05-0678", "012050678", 12050678),
        ("Ada Lovelace", "ada  lovelace", "Ada\u00a0Lovelace", "Ada\u200b Lovelace\ufeff", "Ada Love\u00adlace"),
        ("José Søren", "Jose\u0301 Soren", "JOSE SØREN", "José Søren".encode()),
        (uuid.UUID(int=1 << 100), uuid.UUID(int=1 << 100).hex, f"{{{uuid.UUID(int=1 << 100)}}}"),
    ],
    ids=lambda spellings: ascii(spellings[0]),
)
def test_one_person_has_one_shard_however_the_id_is_spelt(spellings):
    assert len(set(map(shard, spellings))) == 1
    assert len(set(canonical_ids(spellings, str))) == 1


@given(
    st.integers(0, 10**20), st.integers(0, 5), st.lists(st.tuples(st.integers(0, 30), st.sampled_from("-/ _\u200d")))
)
def test_padding_and_separators_never_move_a_subject(number, zeros, separators):
    letters = list(f"P{'0' * zeros}{number}")
    for place, separator in separators:
        letters.insert(place, separator)
    assert shard("".join(letters)) == shard(f"p{number}")


def test_different_people_stay_apart():
    ids = [*range(3000), *(f"P{n:04}" for n in range(3000)), *(2**62 + n for n in range(9)), "李明", "李朋", "12e34"]
    assert len(set(canonical_ids(["0-0", "0-1", "3E-101", "3E-102"], str))) == 4
    ids += [hashlib.sha256(bytes([n])).hexdigest() for n in range(256)]
    assert len(set(canonical_ids(ids, str))) == len(ids)


@pytest.mark.parametrize(
    "placeholder",
    [
        *("", " ", "--", "?", "\u200b", "unknown", "Unknown ", "NaT", "N/A", "n.a.", "(null)", "<NA>", r"\N", "#REF!"),
        *("000-00-0000", "XXX-XX-XXXX", "-999", -1, -1.0, None, math.nan, math.inf, uuid.UUID(int=0)),
        *(pd.NA, pd.NaT, np.datetime64("NaT", "s"), np.ma.masked),
    ],
    ids=ascii,
)
def test_a_placeholder_is_no_id(placeholder):
    with pytest.raises(InvalidArgument, match="has no subject id"):
        shard(placeholder)


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        ([2**60 + 1, float(2**60 + 1)], "may have been rounded"),
        ([np.float32(2**24 + 1)], "may have been rounded"),
        (["1.23457E+11"], "may have been rounded"),
        (["1152921504606846976.0"], "may have been rounded"),
        (["7.000"], "decimals or thousands"),
        (["2020-007", "2020-7"], "spell them alike"),
        (["7.50", 7.5], "spell them alike"),
        ([object()], "one text or number"),
        ([[1, 2]], "one text or number"),
    ],
)
def test_an_id_that_might_split_a_person_is_refused(ids, message):
    with pytest.raises(InvalidArgument, match=message):
        canonical_ids(ids, str)


@pytest.mark.parametrize("filler", ["ditto", "Same as above", "siehe oben"])
def test_a_word_that_fills_in_for_ids_is_refused_with_a_count(filler):
    ids = [one for number in range(30) for one in (f"P{number}", filler)]
    with pytest.raises(InvalidArgument, match=r"^1 has no subject id.* 29 more, up to row 59"):
        canonical_ids(ids, str)
    assert len(set(canonical_ids([*ids[::2], "beef", "beef"], str))) == 31
