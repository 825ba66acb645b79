import logging


def pytest_runtest_setup():
    # pytest listens to every logger that does not propagate, and PyTorch prints each graph for whoever listens to this.
    tracing = logging.getLogger("torch.__trace")
    tracing.propagate, tracing.disabled = True, True
    tracing.handlers.clear()
