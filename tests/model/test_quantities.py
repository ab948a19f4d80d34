import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from poolform.model import quantities as q
from poolform.model.place import parse_place
from poolform.model.quantities import GIB, Accelerator, Amount

PARSERS = [
    (q.parse_cpus, q.format_cpus),
    (q.parse_size, q.format_size),
    (q.parse_memory, q.format_memory),
    (q.parse_duration, q.format_duration),
    (q.parse_accelerator, str),
    (parse_place, str),
]


@pytest.mark.parametrize(
    ("parse", "spellings", "value"),
    [
        (q.parse_cpus, ["500m", "0.5", ".5", 0.5], Amount(0.5)),
        (q.parse_cpus, ["2+", "2.0+", "2000m+"], Amount(2, True)),
        (q.parse_memory, ["16Gi", "16GB", "16", 16, "16 gib", "16384Mi"], Amount(16 * GIB)),
        (q.parse_size, ["500GB", "500"], 500 * GIB),
        (q.parse_duration, ["90m", "1h30m", "1.5h", "1:30:00", 5400], 5400),
        (q.parse_accelerator, ["H100:8", "h100:8", "H100: 8"], Accelerator("H100", 8)),
        (q.parse_accelerator, ["L4:0.5"], Accelerator("L4", 0.5)),
        (q.parse_accelerator, ["2", 2], Accelerator(None, 2)),
    ],
)
def test_spellings(parse, spellings, value):
    assert [parse(text) for text in spellings] == [value] * len(spellings)


@pytest.mark.parametrize(
    ("parse", "text", "hint"),
    [
        (q.parse_cpus, "0", "above zero"),
        (q.parse_cpus, "0,5", "Write 2, 0.5"),
        (q.parse_cpus, "nan", "Write 2, 0.5"),
        (q.parse_memory, "500m", "500Mi"),
        (q.parse_size, "-1", "not a size"),
        (q.parse_duration, "12:30", "1h30m"),
        (q.parse_accelerator, "H100:1.5", "whole number"),
    ],
)
def test_refusals_say_what_to_write(parse, text, hint):
    with pytest.raises(ValueError, match=hint):
        parse(text)


PIECES = st.sampled_from([*"0159.+-:/* mGihsd", "H100", "gcp", "local", "runpod", "k8s", "tpu-", "e9", "٣", "\n", "B"])


@pytest.mark.parametrize(("parse", "write"), PARSERS)
@given(text=st.text() | st.lists(PIECES, max_size=6).map("".join))
def test_any_text_is_refused_or_reads_back_the_same(parse, write, text):
    value = None
    with contextlib.suppress(ValueError):
        value = parse(text)
    assert value is None or parse(write(value)) == value
