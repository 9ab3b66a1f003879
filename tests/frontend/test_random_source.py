"""Whatever the source, evtc gives eager's answer or an `EvtcError`. It may answer where eager's checks are stricter."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.frontend import random_source
from tests.frontend.common import with_source, without_source

SEEDS = st.integers(0, 2**32).map(random.Random)


def damaged(random):
    """A program with some of its characters lost, repeated or changed."""
    source = random_source.program(random)
    start = random.randrange(len(source))
    patch = random.choice(["", *"\0\f\t\r\n\ufeff\udc80\\'(),:*é1x"])
    return source[:start] + patch + source[start + random.randint(-3, 3) :]


@pytest.mark.parametrize(
    ("write", "wrap"),
    [
        (random_source.call, with_source),
        (random_source.mutation, with_source),
        (random_source.program, with_source),
        (random_source.program, without_source),
        (damaged, with_source),
    ],
)
def test_eagers_answer_or_a_refusal(write, wrap):
    compared = []

    @settings(max_examples=60, derandomize=True, deadline=None, database=None)
    @given(SEEDS.map(write))
    def run(source):
        for want, got in random_source.outcomes(source, wrap):
            if isinstance(got, Exception) or not isinstance(want, Exception):
                random_source.assert_same(want, got)
                compared.append(source)

    run()
    assert len(compared) >= 4
