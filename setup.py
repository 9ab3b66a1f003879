"""Copies the headers of CUTLASS and CCCL into evtc/include, from the packages that the build requires.

To depend on those packages would replace the user's: `nvidia-cutlass` brings `cuda-python`, which pins the
`cuda-bindings` that torch uses, and CUTLASS 4.2 needs an older CCCL than a current CUDA has.
"""

import shutil
from importlib import metadata
from itertools import islice
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py

FOLDERS = {
    "nvidia-cutlass": ("cutlass_library/source/include/",),
    "nvidia-cuda-cccl": ("nvidia/cu13/include/cccl/cuda/", "nvidia/cu13/include/cccl/nv/"),
}


class WithHeaders(build_py):
    def run(self):
        super().run()
        target = Path("." if self.editable_mode else self.build_lib, "evtc", "include")
        shutil.rmtree(target, ignore_errors=True)
        for name, folders in FOLDERS.items():
            for package in islice(metadata.distributions(name=name), 1):
                for file in package.files:
                    if str(file).startswith(folders) or "licenses" in file.parts:
                        (target / file).parent.mkdir(parents=True, exist_ok=True)
                        shutil.copyfile(file.locate(), target / file)


setup(cmdclass={"build_py": WithHeaders})
