"""`released.pt` was written by evtc 0.1.0: plans and modules that had been called, with their arguments and results."""

import copy
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_map_only

import evtc

FILE = Path(__file__).with_name("released.pt")
STORED = torch.load(FILE, weights_only=False)


@pytest.mark.parametrize("name", STORED["calls"])
def test_it_gives_what_it_gave(name, device):
    call, args, kwargs, want = STORED["calls"][name]
    if device == "cuda" and name in ("attention", "a partial of linear"):  # float32, and a tensor of its own
        device = "cpu"
    args, kwargs = tree_map_only(torch.Tensor, lambda x: x.to(device), (args, kwargs))
    for each in (copy.deepcopy(call), pickle.loads(pickle.dumps(call))):
        each = each.to(device) if isinstance(each, torch.nn.Module) else each
        torch.testing.assert_close(each(*args, **kwargs), want, check_device=False)


def test_options_state_dicts_reports_and_functions():
    plan = STORED["calls"]["gemm"][0]
    assert type(plan) is evtc.Gemm and plan.options.precise and plan.options.config == {"tile_n": 128}
    fresh = evtc.nn.FusedMLP(8, 6, activation="swiglu")
    fresh.load_state_dict(STORED["states"]["FusedMLP"])
    _, args, _, want = STORED["calls"]["FusedMLP"]
    torch.testing.assert_close(fresh(*args), want)
    assert repr(STORED["report"][0]) == STORED["report"][1]
    assert STORED["functions"] == [evtc.gemm, evtc.mlp, evtc.grouped_gemm, evtc.per_group, evtc.attention]


def test_it_loads_where_evtc_has_not_been_imported():
    script = "import pickle; assert pickle.loads(b'cevtc.plans.gemm\\nGemm\\n.').__module__ == 'evtc.api.gemm'"
    subprocess.run([sys.executable, "-c", script], cwd=FILE.parents[2], check=True)
