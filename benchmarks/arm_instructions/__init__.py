"""Instructions that a run takes on Arm, counted under qemu. `__main__.py` is the command."""
