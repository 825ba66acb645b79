import fcntl
import os
import shutil
import sys

import pytest

from tests.library import models
from tests.library.binding import Library
from tests.library.builds import build_library, output_of
from tests.support import missing, need_program


@pytest.fixture(scope="session")
def build(tmp_path_factory):
    """The folder of CMake's build. Under pytest-xdist the first worker to ask makes it, and the others wait."""
    need_program("cmake")
    if sys.platform != "linux":
        missing("the library's tests use Linux's linker and its file names")
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "library"
    with open(folder.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "built").exists():
            warnings = "CMAKE_C_FLAGS=-Wall -Wextra -Werror"
            java = f"POCKETGRAPH_JAVA={bool(shutil.which('javac'))}"
            build_library(folder, warnings, java, "CMAKE_EXPORT_COMPILE_COMMANDS=ON", "CMAKE_INSTALL_LIBDIR=lib")
            (folder / "built").touch()
    return folder


@pytest.fixture(scope="session")
def installed(build, tmp_path_factory):
    """A prefix that was installed to, and then moved."""
    folder = tmp_path_factory.mktemp("prefix")
    output_of("cmake", "--install", build, "--prefix", folder / "first")
    return (folder / "first").rename(folder / "moved")


@pytest.fixture
def library(build):
    opened = Library(build / "libpocketgraph.so")
    yield opened
    opened.close()


@pytest.fixture
def saved(tmp_path):
    """Writes a model to a file, with its stored program."""
    return lambda model, name="model.pocket": models.save(model, tmp_path / name)
