import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from poolform.model import variables
from poolform.worker import log
from poolform.worker.log import Masker

SECRETS = ["abababab", "ababababcc", "ccddccddx"]


def through(masker, pieces):
    return b"".join(map(masker.feed, pieces)) + masker.flush()


@given(st.lists(st.sampled_from([*SECRETS, "ab", "c", "d", "\n"]), max_size=8), st.lists(st.integers(0, 60)))
def test_no_way_of_splitting_the_output_shows_a_secret(words, cuts):
    text, cuts = " ".join(words).encode(), sorted(cuts)
    pieces = [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    assert through(Masker(SECRETS), pieces).decode() == " ".join("***" if word in SECRETS else word for word in words)


def test_a_secret_is_masked_line_by_line_and_as_it_is_quoted():
    masker = Masker(["first line\nsecond line", 'it\'s a "secret"', "short"])
    text = b"""$'first line\\nsecond line' 'it'\\''s a "secret"' "it's a \\"secret\\"" second line short"""
    assert through(masker, [text]) == b"""$'***' '***' "***" *** short"""


@pytest.mark.parametrize("script", ['set -x; : "$S"', "export", 'printf %q "$S"', "set"])
def test_bash_has_no_way_to_quote_a_secret_past_the_mask(script):
    secret = "Pa$$ `w0rd`-\\\"x'y!(hidden)"
    done = subprocess.run(["bash", "-c", script], env={"S": secret}, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    assert b"hidden" in done.stdout and b"hidden" not in through(Masker([secret]), [done.stdout])


def test_output_that_keeps_looking_like_a_secret_is_not_held_back():
    masker = Masker(["a" * 9])
    assert all(masker.feed(b"a" * 1000) for _ in range(3))


def test_the_notice_at_submit_and_the_node_agree():
    assert variables.SHORTEST_MASKED == log.SHORTEST_MASKED
