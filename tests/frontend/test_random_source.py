"""Whatever the source, evtc gives eager's answer or an `EvtcError`. It may answer where eager's checks are stricter."""

import itertools
import random
from collections import Counter

import pytest

from tests.frontend import random_source
from tests.frontend.common import with_source, without_source

PROGRAMS = 60


def damaged(random):
    """A program with some of its characters lost, repeated or changed."""
    source = random_source.program(random)
    start = random.randrange(len(source))
    patch = random.choice(["", *"\0\f\t\r\n\ufeff\udc80\\'(),:*é1x"])
    return source[:start] + patch + source[start + random.randint(-3, 3) :]


writers = pytest.mark.parametrize(
    ("write", "wrap"),
    [
        (random_source.call, with_source),
        (random_source.mutation, with_source),
        (random_source.program, with_source),
        (random_source.program, without_source),
        (damaged, with_source),
    ],
)


def drawn(write, first):
    return (write(random.Random(seed)) for seed in itertools.count(first))


def outcomes(sources, wrap):
    return Counter(
        each for source in itertools.islice(sources, PROGRAMS) for each in random_source.compare(source, wrap)
    )


@writers
def test_what_eager_runs_gets_eagers_answer(write, wrap):
    found = outcomes(filter(random_source.eager_runs, drawn(write, 0)), wrap)
    assert found["compared"] > 0.8 * found.total(), found


@writers
def test_the_rest_gets_an_error(write, wrap):
    """Never one of evtc's internals. Among these are the programs with huge numbers, some of which are right."""
    found = outcomes(itertools.filterfalse(random_source.eager_runs, drawn(write, 10**6)), wrap)
    assert found["refused"] + found["raises"] > 0.7 * found.total(), found
