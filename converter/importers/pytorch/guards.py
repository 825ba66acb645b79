from typing import Any


def check_guards(program: Any, sizes: Any) -> None:
    pass
