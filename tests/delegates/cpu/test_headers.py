"""The C export takes only the files of the kernels that a model calls, so each must include all that it needs."""

import subprocess

import pytest

from pocketgraph.converter.formats.c.library import kernel_source
from pocketgraph.delegates.cpu.library import NATIVE
from tests.support import need_program

FILES = sorted(path.stem for path in NATIVE.glob("kernels/*.h") if "\nPG_KERNEL(" in path.read_text())


@pytest.mark.parametrize("name", FILES)
def test_a_file_of_kernels_compiles_alone(name):
    command = need_program("cc"), "-std=c11", "-Werror=implicit-function-declaration", "-fsyntax-only", "-xc", "-"
    result = subprocess.run(command, input=kernel_source("portable", [name]), text=True, capture_output=True)
    assert result.returncode == 0, result.stderr
