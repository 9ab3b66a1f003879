"""Values that depend on where an element is: indices, masks and random numbers."""

import pytest
import torch
import torch.nn.functional as F

import evtc
from evtc.compiler.compiled import draw_seed
from evtc.ir import philox
from tests.gradients import check_gradients
from tests.lowering.common import blank, lowered, temporary_bytes
from tests.lowering.test_reductions import constant
from tests.support import check, operands

M, N = 301, 520


def test_indices_follow_their_elements_through_views(device):
    def fn(accum):
        marked = torch.where((evtc.rows(accum) + 2 * evtc.cols(accum)) % 5 == 0, 0, accum)
        left, right = marked.chunk(2, -1)
        return (left.tril(3) + right.triu(-2)).mT, evtc.cols(right) * 3 + evtc.rows(right) + (right > 1e9)

    check(fn, *operands(77, 208, 40, device, batch=(2,)))


def test_gather_and_cross_entropy_with_ignored_rows(device):
    def fn(accum, target):
        return F.cross_entropy(accum.float(), target), accum.gather(1, target.clamp(min=0)[:, None])

    target = torch.randint(N, (M,), device=device)
    target[::7] = -100
    check(fn, *operands(M, N, 40, device), target)


def log_probabilities(accum, labels):
    return accum.float().log_softmax(-1).gather(2, labels.unsqueeze(2)).squeeze(2)


def negative_log_likelihood(accum, labels):
    return F.nll_loss(F.log_softmax(accum.flatten(0, 1), dim=1), labels.flatten(), ignore_index=3, reduction="none")


@pytest.mark.parametrize("fn", [log_probabilities, negative_log_likelihood])
def test_one_column_of_a_log_softmax_stores_no_logits(fn, device):
    labels = torch.randint(N, (2, M), device=device)
    labels[:, ::7] = 3
    check(fn, *operands(M, N, 40, device, batch=(2,)), labels)
    check_gradients(fn, *operands(M, N, 40, "cpu", batch=(2,)), labels.cpu())
    assert temporary_bytes(lowered(fn, blank(2, M, 40), blank(40, N), labels.cpu())) < M * N


def test_a_log_softmax_along_another_dimension_is_gathered_as_it_is():
    def fn(accum, index):
        return accum.log_softmax(0).gather(1, index), accum.log_softmax(1).gather(1, index[:70])

    check(fn, *operands(M, N, 40, "cpu", torch.float32), torch.randint(N, (M, 1)))


def test_a_list_of_positions_reads_a_copy(device):
    def fn(accum):
        heads = accum.unflatten(-1, (-1, 4, 26))
        key = heads[:, :, [-2]]
        key += 1
        return key, heads[:, 1, [3, 0]]

    def assigned(accum):
        accum[:, [1]] = 0
        return accum

    check(fn, *operands(M, N, 40, device))
    with pytest.raises(evtc.EpilogueError, match="list of indices"):
        evtc.gemm(*operands(M, N, 40, device), assigned)


def two_sites(accum, p):
    return F.dropout(accum, p), F.dropout(accum, p)


def masks(device, p=0.3):
    return [result != 0 for result in evtc.gemm(*constant(1, M, N, device), two_sites, p)]


def assert_rate(events, probability):
    deviation = (probability * (1 - probability) / events.numel()) ** 0.5
    assert abs(events.double().mean().item() - probability) <= 4.5 * deviation


@pytest.mark.parametrize("p", [0.0, 0.1, 0.5, 0.97])
def test_dropout_keeps_its_share_and_scales_it(p, device):
    result, _ = evtc.gemm(*constant(1, M, N, device), two_sites, p)
    assert_rate(result != 0, 1 - p)
    kept = result[result != 0]
    torch.testing.assert_close(kept, torch.full_like(kept, 1 / (1 - p)))


def test_sites_calls_and_neighbours_are_independent(device):
    (first, second), (again, _) = masks(device), masks(device)
    pairs = [(first, second), (first, again), (first[1:], second[:-1]), (first[:, 1:], again[:, :-1])]
    pairs += [(first[:, step:], first[:, :-step]) for step in (1, 2, 8, 128)]
    pairs += [(first[step:], first[:-step]) for step in (1, 8, 64)]
    for x, y in pairs:
        assert_rate(x == y, 0.7**2 + 0.3**2)


def test_dropout_follows_manual_seed(device):
    def mask(seed):
        torch.manual_seed(seed)
        return masks(device)[0]

    assert torch.equal(mask(1), mask(1))
    assert not torch.equal(mask(1), mask(2))


def test_a_mask_belongs_to_the_element_however_it_is_reached(device):
    def fn(accum):
        x = F.dropout(accum, 0.5)
        return x, x[:, 1::2] + 2 * x[:, ::2], x.T, x.float().sum(0)

    x, pairs, transposed, sums = evtc.gemm(*constant(1, M, N, device), fn)
    assert torch.equal(pairs, x[:, 1::2] + 2 * x[:, ::2])
    assert torch.equal(transposed, x.T)
    assert torch.equal(sums, x.float().sum(0))


@pytest.mark.parametrize("width", [208, 202, 201])  # a kernel draws four, two or one from a counter
def test_random_numbers_follow_the_flat_index_at_any_width(width, device):
    def fn(accum):
        return torch.rand_like(accum.float()) * accum, F.dropout(accum, 0.25)

    ones = constant(1, M, width, device)
    torch.manual_seed(5)
    values, dropped = evtc.gemm(*ones, fn)
    torch.manual_seed(5)
    seed, index = draw_seed(values.device).cpu(), torch.arange(M * width).view(M, width)
    assert torch.equal(values.cpu(), philox.uniform(seed, index, 0))
    assert torch.equal(dropped.cpu() == 0, philox.uniform(seed, index, 1) < 0.25)


def test_the_four_numbers_of_one_counter_are_independent():
    values = philox.uniform(torch.randint(2**62, (2,)), torch.arange(2**20), 0).view(-1, 2, 4, 2).transpose(1, 2)
    cells = ((values.reshape(-1, 4) * 8).long() * 8 ** torch.arange(4)).sum(1)
    counts, mean = cells.bincount(minlength=8**4), len(cells) / 8**4
    chi_square = ((counts - mean).square() / mean).sum()
    assert abs(chi_square - 8**4) < 4.5 * (2 * 8**4) ** 0.5


def test_random_numbers_are_uniform(device):
    values = evtc.gemm(*constant(1, M, N, device), lambda accum: torch.rand_like(accum.float()) * accum)
    assert 0 <= values.min() <= values.max() < 1
    for tenth in range(10):
        assert_rate((values * 10).floor() == tenth, 0.1)


@pytest.mark.parametrize(
    ("counter", "key", "want"),
    [
        ((0, 0), 0, (0xFF1DAE59, 0x6CD10DF2)),
        ((0xFFFFFFFF, 0xFFFFFFFF), 0xFFFFFFFF, (0x2C3F628B, 0xAB4FD7AD)),
        ((0x243F6A88, 0x85A308D3), 0x13198A2E, (0xDD7CE038, 0xF62A4C12)),
    ],
)
def test_philox_gives_the_known_answers(counter, key, want):
    assert tuple(word.item() for word in philox.philox(*torch.tensor([*counter, key]))) == want
