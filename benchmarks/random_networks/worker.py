"""A delegate in a process of its own, which may have another build of the package, or be an Arm one under qemu.

Models are converted once, in the parent, and a crash here is one network's failure.
"""

import os
import pickle
import subprocess
import sys
from contextlib import suppress

from benchmarks.native_build import ROOT
from pocketgraph.tools.random_networks.trial import Declined, interpret


class Worker:
    def __init__(self, delegate, python=(sys.executable,), **variables):
        self._command = [*python, "-m", __name__, delegate]
        self._environment, self._process = os.environ | variables, None

    def run(self, trial):
        request = pickle.dumps((trial.content, trial.inputs, trial.network.threads))
        if self._process is None:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            self._process = subprocess.Popen(self._command, cwd=ROOT, env=self._environment, **pipes)
        try:
            self._process.stdin.write(request)
            self._process.stdin.flush()
            answer = pickle.load(self._process.stdout)
        except (EOFError, BrokenPipeError):
            raise ChildProcessError(f"the process ended with status {self.close()}") from None
        if isinstance(answer, Exception):
            raise answer
        return answer

    def close(self):
        process, self._process = self._process, None
        if process is not None:
            process.communicate()
        return process and process.returncode


def serve(delegate):
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # Drivers print there too.
    with suppress(EOFError):
        while True:
            content, inputs, threads = pickle.load(sys.stdin.buffer)
            try:
                answer = interpret(content, inputs, delegate, threads)
            except Declined as declined:
                answer = declined
            except Exception as error:
                answer = RuntimeError(repr(error))
            pickle.dump(answer, answers)
            answers.flush()


if __name__ == "__main__":
    serve(sys.argv[1])
