"""evtc as a user installs it. What it depends on is taken from the environment, so nothing is downloaded."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check", "--no-cache-dir"]
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation"]
IMPORT = """
import sys, torch
before = set(sys.modules)
import evtc
assert not torch.cuda.is_initialized()
added = set(sys.modules) - before
assert not (others := {name.partition(".")[0] for name in added} - {"evtc", *sys.stdlib_module_names}), others
late = "evtc.tools.", "evtc.runtime.driver"
assert not (early := [name for name in added if name.startswith(late)]), early
"""

pytestmark = pytest.mark.slow


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def installed_python(site, *words):
    others = [path for path in sys.path if path and Path(path).resolve() != ROOT]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(site), *map(os.path.abspath, others)])}
    return run(sys.executable, *words, cwd=site.parent, env=environment)


def files(folder):
    found = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return {path: (folder / path).read_bytes() for path in found if not {"__pycache__", "include"} & set(path.parts)}


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_installed_outside_the_checkout_it_runs_the_main_example(tmp_path, origin):
    tree, site = tmp_path / "tree", tmp_path / "site"
    shutil.copytree(ROOT, tree, ignore=shutil.ignore_patterns(".?*", "__pycache__", "*.egg-info", "build", "dist"))
    shutil.rmtree(tree / "evtc" / "include", ignore_errors=True)  # an editable install's
    if origin == "wheel":
        run(*PIP, "wheel", *OFFLINE, "--wheel-dir", tmp_path, tree)
        (source,) = tmp_path.glob("evtc-*.whl")
    else:
        shutil.copy(ROOT / ".gitignore", tree)
        git = ["git", "-C", tree, "-c", "user.name=test", "-c", "user.email=test@example.com"]
        environment = {"PATH": os.environ["PATH"]}  # neither the user's settings nor a hook's GIT_DIR
        for words in (["init"], ["add", "."], ["commit", "-m", "test"]):
            run(*git, *words, env=environment)
        source = f"git+{tree.as_uri()}"
    run(*PIP, "install", *OFFLINE, "--target", site, source)
    shutil.move(tree / "examples" / "adam.py", tmp_path)
    shutil.rmtree(tree)

    templates = {"templates" / path: data for path, data in files(ROOT / "templates").items()}
    assert files(site / "evtc") == files(ROOT / "evtc") | templates and (site / "evtc" / "py.typed").exists()
    assert {path.name.partition("-")[0] for path in site.iterdir()} == {"evtc", "bin"}
    assert len(list(site.glob("evtc/include/*.dist-info/licenses/*"))) == 2
    assert "BSD 3-Clause" in next(site.glob("*.dist-info/licenses/LICENSE")).read_text()

    # One process, since importing torch is most of the time: the import, the example, then the command.
    runner, entry = ("run_path", "site/bin/evtc") if origin == "wheel" else ("run_module", "evtc")
    script = f"""{IMPORT}
import runpy
assert evtc.__file__.startswith({str(site)!r})
runpy.run_path("adam.py", run_name="__main__")
from evtc.runtime import toolchain
for folder in (toolchain.templates_dir(), toolchain.cutlass_dir(), toolchain.cccl_dir()):
    assert folder.is_relative_to({str(site)!r}), folder
assert torch.compile(abs, backend="evtc") and "evtc.pytorch.backend" in sys.modules
sys.argv[1:] = ["explain", "swiglu", "--show", "tree"]
runpy.{runner}({entry!r}, run_name="__main__")
"""
    printed = installed_python(site, "-c", script)
    assert "registers, 0 bytes spilled" in printed and "accumulator, part 1" in printed
