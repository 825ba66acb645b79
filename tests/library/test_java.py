"""The Java binding, on the desktop's JVM with its checks of JNI turned on."""

import re
from dataclasses import replace

import numpy as np
import pytest

from pocketgraph.schema.types import DType, Quantization
from tests import small_models
from tests.library import models
from tests.library.builds import HEADER, PROGRAMS, ROOT, output_of
from tests.support import need_program, run_reference


@pytest.fixture(scope="module")
def javac():
    return need_program("javac")


def test_the_binding_works_and_the_jvm_has_no_complaint(javac, build, saved, tmp_path):
    classifier = small_models.classifier()
    labels = ("ant", "🐝", "猫", *map(str, range(500)))
    saved(replace(classifier, labels=labels, attachments={"語彙🐝": b"a\0b"}), "classifier-🐝.pocket")
    for make in small_models.counter, small_models.collatz, small_models.embedder, models.encoder, models.selector:
        saved(make(), f"{make.__name__}.pocket")
    saved(models.identity((2,), quantization=Quantization(DType.UINT8, 0.25, 7)), "bytes.pocket")
    content = (tmp_path / "classifier-🐝.pocket").read_bytes()
    (tmp_path / "app.apk").write_bytes(b"zip" + content)
    (white_scores,) = run_reference(classifier, np.full((1, 3, 8, 8), 2, np.float32))

    jar = build / "pocketgraph.jar"
    output_of(javac, "-encoding", "UTF-8", "-cp", jar, "-d", tmp_path, PROGRAMS / "Checks.java")
    with open(tmp_path / "app.apk", "rb") as asset:
        flags = "-Xcheck:jni", "-XX:+DisplayVMOutputToStdout", f"-Djava.library.path={build}", "-cp", f"{jar}:."
        arguments = asset.fileno(), len(content), *white_scores[0]
        printed = output_of("java", *flags, "Checks", *arguments, cwd=tmp_path, pass_fds=[asset.fileno()], timeout=300)
    assert printed == "passed\n"


def test_the_c_functions_are_those_that_java_declares(javac, build, tmp_path):
    folder = ROOT / "library/java"
    output_of(javac, "-d", tmp_path, "-h", tmp_path, *folder.glob("pocketgraph/*.java"))
    declarations = tmp_path / "pocketgraph_Native.h"
    cache = (build / "CMakeCache.txt").read_text()
    includes = [f"-I{path}" for path in (HEADER.parent, *re.findall(r"^JAVA_INCLUDE_PATH2?:PATH=(.*)", cache, re.M))]
    output_of("cc", "-fsyntax-only", "-Werror", *includes, "-include", declarations, folder / "native.c")
    exported = output_of("nm", "--format=just-symbols", "--dynamic", "--defined-only", build / "libpocketgraph_jni.so")
    assert set(exported.split()) == set(re.findall(r"Java_\w+", declarations.read_text()))
