"""`file.py:fn` and the options that describe its call."""

import argparse
import sys

import pytest
import torch

import evtc
from evtc.tools import loader
from tests.support import assert_accurate, eager, exact

SOURCE = """import torch

SCALE = 2.0


def scaled(accum, bias, residual, alpha: float, *, mode="none"):
    # Größe
    return torch.nn.functional.gelu(accum * SCALE + bias, approximate=mode) * alpha + residual
"""


@pytest.fixture(autouse=True)
def file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "model.py").write_text(SOURCE, encoding="utf-8")
    return tmp_path / "model.py"


def load(*words):
    parser = argparse.ArgumentParser()
    loader.add_arguments(parser)
    return loader.load(parser.parse_args(["--shape", "33x24x16", *words]))


@pytest.mark.parametrize("options", [[], ["--call", "gemm"], ["--weights", "2"]])
def test_the_example_is_a_call_that_runs(device, options):
    example = load("model.py:scaled", "--arg", "residual=MxN:fp32", "--arg", "mode=tanh", *options)
    (a, b, *args), kwargs = example.inputs(device)
    got = example.plan(device)(a, b, *args, **kwargs)
    if example.call == "linear":
        b = tuple(part.T for part in b) if example.weights > 1 else b.T
    assert_accurate(got, exact(example.fn, a, b, *args, **kwargs), eager(example.fn, a, b, *args, **kwargs))
    assert str(example) == (
        "scaled(accum, bias=bfloat16[24], residual=float32[33, 24], alpha=0.5, mode='tanh') "
        "after a 33x24x16 GEMM in bfloat16"
    )


@pytest.mark.parametrize(
    "spec, value",
    [
        ("N", "bfloat16[24]"),
        ("Mx1:float32", "float32[33, 1]"),
        ("MxN/2", "bfloat16[33, 12]"),
        ("0x4", "bfloat16[0, 4]"),
        ("128:int64", "int64[128]"),
        ("scalar:f32", "float32[]"),
        ("128", "128"),
        ("1e-8", "1e-08"),
        ("-inf", "-inf"),
        ("None", "None"),
        ("false", "False"),
        ("'N'", "'N'"),
        ("torch.float16", "torch.float16"),
    ],
)
def test_specs(spec, value):
    assert repr(load("model.py", "--arg", f"residual={spec}").args[1]) == value


def test_data_is_repeatable_and_as_asked():
    example = load("model.py", "--arg", "residual=MxN:positive", "--arg", "bias=N:int64", "--grad")
    (a, _, bias, residual, _), _ = example.inputs("cpu")
    assert torch.equal(a, example.inputs("cpu")[0][0]) and a.requires_grad
    assert residual.min() >= 0 and 0 <= bias.min() < bias.max() < 24


def test_ready_made_and_imported_functions():
    assert load("swiglu").fn is load("evtc.epilogues:swiglu").fn is evtc.epilogues.swiglu


@pytest.mark.parametrize(
    "words, message",
    [
        (["model.py"], r"(?s)needs an example of residual.*--arg residual=SPEC"),
        (["model.py:other"], r"(?s)has no 'other'.*It defines scaled"),
        (["model.py:SCALE"], "this is a float"),
        (["absent.py:f"], "there is no file 'absent.py'"),
        (["absent:f"], "No module named 'absent'"),
        (["model.py", "--arg", "residue=N"], r"(?s)no parameter 'residue'.*bias, residual"),
        (["model.py", "--arg", "residual"], "NAME=SPEC"),
        (["model.py", "--arg", "residual=[M,N]"], "is not an argument's SPEC"),
        (["model.py", "--arg", "residual=M/2"], "M/2 is not a whole number"),
        (["model.py", "--arg", "residual=N:complex64"], "not a dtype that evtc takes"),
        (["swiglu", "--shape", "4x4"], "three positive sizes"),
        (["swiglu", "--shape", "4x0x4"], "three positive sizes"),
        (["swiglu", "--weights", "5"], "does not divide N"),
        (["swiglu", "--arch", "sm_70"], "Ampere"),
        (["swiglu", "--config", "{tile_n: 1}"], "not valid JSON"),
    ],
)
def test_what_is_lacking_is_named(words, message):
    with pytest.raises(evtc.EvtcError, match=message):
        load(*words)


@pytest.mark.parametrize(
    "source, message",
    [
        ("def f(accum:\n", r"(?s)not valid Python.*model.py:1"),
        ("x = 1\ny = x / 0\n", r"(?s)ZeroDivisionError.*model.py:2.*y = x / 0"),
        ("raise SystemExit(0)\n", r"(?s)SystemExit.*__main__"),
    ],
)
def test_a_file_that_does_not_load_is_shown_at_its_line(file, source, message):
    file.write_text(source)
    with pytest.raises(evtc.EpilogueError, match=message):
        load("model.py:f")


@pytest.mark.parametrize(
    "data",
    [
        SOURCE.replace("\n", "\r\n").encode("utf-8-sig"),
        SOURCE.replace("    ", "\t").rstrip().encode(),
        f"# coding: latin-1\n{SOURCE}".encode("latin-1"),
    ],
    ids=["windows", "tabs", "latin-1"],
)
def test_a_file_as_other_editors_save_it_gives_the_same_graph(file, data):
    examples = dict.fromkeys(["accum", "bias", "residual"], torch.ones(4, 4)) | {"alpha": 0.5}
    want = evtc.trace(load("model.py", "--arg", "residual=N").fn, examples).graph
    file.write_bytes(data)
    assert evtc.trace(load("model.py", "--arg", "residual=N").fn, examples).graph == want


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_a_file_that_python_cannot_decode_is_refused_for_its_encoding(file, encoding):
    file.write_text(SOURCE.replace("SCALE", "GRÖSSE"), encoding=encoding)
    with pytest.raises(evtc.EpilogueError, match="Save it as UTF-8"):
        load("model.py")


def test_a_file_is_not_run_as_a_script_and_finds_its_neighbours(file, capsys):
    (folder := file.parent / "a: b").mkdir()
    (folder / "neighbour_of_model.py").write_text("SHIFT = 3\n")
    (folder / "my model.py").write_text(
        "import sys\nfrom neighbour_of_model import SHIFT\nassert len(sys.argv) == 1 and __name__ != '__main__'\n"
        "print('loading')\ndef f(accum): return accum + SHIFT\n"
    )
    assert load("a: b/my model.py:f").fn(1) == load("a: b/my model.py").fn(1) == 4
    assert capsys.readouterr().out == ""
