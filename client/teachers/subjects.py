"""When two ids name the same subject, and which teacher learns from that subject."""

import datetime
import hmac
import re
import unicodedata
import uuid
from collections import Counter
from collections.abc import Iterable
from decimal import Decimal
from numbers import Integral
from pathlib import PurePath

import numpy as np
import torch

from ...protos.errors import InvalidArgument
from ..data.rows import Where

# What programs and people write where they have no id: as it stands, and then in its canonical form.
_MISSING_CODE = re.compile(r"-(1|9+)([.,]0*)?|(?=.*00)0+([-/ ]0+)+|#.+[!?]|\\n")
_MISSING_WORD = re.compile(
    "|na|nan|nat|inf|nil|null|none|noid|blank|empty|missing|undefined|unk|unknown|unspecified|unassigned|tbd|anonymous"
    "|redacted|notavailable|notapplicable|notknown|notrecorded|pending|x{3,}|ditto|idem|same|(sameas|as|see)above"
)
_DECIMAL = re.compile(r"([+-]?\d+)[.,](\d*)")
# The exponent needs a plus or a point before it, since 12e34 is more likely hexadecimal, and 3E-101 a room.
_SCIENTIFIC = re.compile(r"[+-]?\d([.,]\d+e[+-]?|e\+)\d{1,3}")
_DECIMALS_OR_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]000")
_LEADING_ZEROS = re.compile(r"(?<!\d)0+(?=\d)")
_SEPARATORS = re.compile(r"[\W_]+")
# Unicode gives these letters no form without their accent.
_PLAIN_LETTERS = str.maketrans({"ø": "o", "ł": "l", "đ": "d", "ı": "i", "æ": "ae", "œ": "oe"})
_MOSTLY = 0.9
_EXACT_IN_A_FLOAT = 1 << 53
_ROUNDED = "which may have been rounded; store ids as text or as integers, with all their digits"


def shard_of(subject: object, key: bytes, teachers: int) -> int:
    """Give HMAC-SHA256(key, id) mod K. It depends on no other subject, so removing one moves nobody else."""
    (one,) = canonical_ids([subject], lambda _: "the subject")
    return shard_of_canonical(one, key, teachers)


def shard_of_canonical(subject: str, key: bytes, teachers: int) -> int:
    return int.from_bytes(hmac.digest(key, subject.encode(), "sha256")) % teachers


def canonical_ids(subjects: Iterable[object], where: Where) -> list[str]:
    """Reduce each id to its letters and digits, without case, accents or leading zeros.

    To merge two subjects is safe, and to split one is not. Each id is reduced without a look at the others, which
    leaves pairs such as 2020-007 and 2020-7: the first must equal 2020007. Such a pair is refused.
    """
    ids = []
    missing: dict[int, str] = {}
    by_parts: dict[str, tuple[str, str]] = {}
    for row, subject in enumerate(subjects):
        text = _spelling(subject, where(row))
        one = _LEADING_ZEROS.sub("", _SEPARATORS.sub("", text))
        if _MISSING_CODE.fullmatch(text) or _MISSING_WORD.fullmatch(one):
            missing[row] = text
        earlier, spelling = by_parts.setdefault(_unpadded_parts(text), (one, text))
        if earlier != one:
            raise InvalidArgument(
                f"{where(row)} has the subject id {text!r}, and an earlier row has {spelling!r}; if they are one "
                "person, spell them alike, and otherwise make them differ in more than zeros"
            )
        ids.append(one)
    if missing := missing or _fillers(ids):
        first, *others = missing
        more = f" (counting from 0), and so for {len(others):,} more, up to row {others[-1]}" if others else ""
        raise InvalidArgument(
            f"{where(first)} has no subject id, only {missing[first]!r}{more}; fill it in, or remove the row"
        )
    return ids


def _fillers(ids: list[str]) -> dict[int, str]:
    """Find the rows of a word that stands among numbered ids, and far more often than any of them."""
    counts = Counter(ids)
    numbered = [count for one, count in counts.items() if any(map(str.isdecimal, one))]
    if not numbered or len(numbered) < _MOSTLY * len(counts):
        return {}
    most = 2 * max(numbered)
    return {row: one for row, one in enumerate(ids) if counts[one] > most}


def _spelling(subject: object, place: str) -> str:
    """Write an id in lower case, without accents or invisible characters, and a whole number as an integer."""
    text = _text(subject, place).strip()
    if not text.isascii():
        letters = unicodedata.normalize("NFKD", text).casefold().translate(_PLAIN_LETTERS)
        visible = (letter for letter in letters if unicodedata.category(letter)[0] not in "MC")
        text = "".join(str(unicodedata.decimal(letter, letter)) for letter in visible).strip()
    text = text.lower()
    if _DECIMALS_OR_THOUSANDS.fullmatch(text):
        raise InvalidArgument(
            f"{place} has the subject id {text!r}, whose mark may set off decimals or thousands; write it without one"
        )
    if _SCIENTIFIC.fullmatch(text):
        number = Decimal(text.replace(",", "."))
        if int(number.as_tuple().exponent) > 0 or abs(number) >= _EXACT_IN_A_FLOAT:
            raise InvalidArgument(f"{place} has the subject id {text!r}, {_ROUNDED}")
        text = f"{number:f}"
    if (match := _DECIMAL.fullmatch(text)) and not match[2].strip("0"):
        if abs(Decimal(match[1])) >= _EXACT_IN_A_FLOAT:
            raise InvalidArgument(f"{place} has the subject id {text!r}, {_ROUNDED}")
        return match[1]
    return text


def _text(subject: object, place: str) -> str:
    if isinstance(subject, torch.Tensor):
        subject = subject.numpy(force=True)
    if isinstance(subject, np.ndarray) and not subject.ndim:
        subject = subject[()]
    if isinstance(subject, bytes):
        return subject.decode(errors="backslashreplace")
    if isinstance(subject, float | np.floating):
        if np.isfinite(subject) and np.spacing(np.abs(subject)) > 1:
            raise InvalidArgument(f"{place} has the subject id {subject}, {_ROUNDED}")
        return np.format_float_positional(subject, trim="-")
    # The text of another object may hold its address, which differs for each of a subject's rows.
    known = isinstance(subject, str | Integral | Decimal | uuid.UUID | PurePath | datetime.date | np.datetime64)
    if not known and str(subject) not in ("None", "<NA>", "--"):
        raise InvalidArgument(f"{place} has a {type(subject).__name__} for a subject id; give one text or number")
    return str(subject)


def _unpadded_parts(text: str) -> str:
    """Drop the zeros that pad any part of an id, or that end its decimals."""
    text = text.rstrip("0") if _DECIMAL.fullmatch(text) else text
    return _SEPARATORS.sub("-", _LEADING_ZEROS.sub("", text))
