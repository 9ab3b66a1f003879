"""The manual's pages about ops."""

import re
from contextlib import ExitStack
from unittest import mock

import torch

import evtc
from evtc.frontend.ops import table
from evtc.ir.primitives import PRIMITIVES
from tests import op_list
from tests.gradients import check_gradients
from tests.support import operands, randn


def test_the_list_of_ops_is_current():
    assert op_list.PAGE.read_text(encoding="utf-8") == op_list.current_page(), "run python -m tests.op_list"
    listed = {word.rpartition(".")[2] for word in re.findall(r"`([\w.]+)`", op_list.op_list())}
    names = {name.rpartition(".")[2] for name in (*table.SPELLINGS, *table.PROPERTIES) if "__" not in name}
    assert not [name for name in names if name not in listed and name.removesuffix("_") not in listed]


def test_adding_an_op(device):
    """Its blocks are marked `py`, so that they run only here, where the tables are put back afterwards."""
    page, scope = op_list.PAGE.with_name("add-an-op.md").read_text(encoding="utf-8"), {}
    with ExitStack() as stack:
        for each in (table.SPELLINGS, table._by_identity, PRIMITIVES):
            stack.enter_context(mock.patch.dict(each))
        exec("".join(re.findall(r"```py\n(.*?)```", page, re.DOTALL)), scope)
        tensors = (*operands(37, 48, 32, device, torch.float32), randn(48, device=device, dtype=torch.float32))
        check_gradients(scope["distance"], *tensors)
        kernel, *_ = evtc.Gemm(scope["distance"], arch="sm_90a").compile(*(x.detach() for x in tensors)).kernels
    assert "erfcxf(" in kernel.source
