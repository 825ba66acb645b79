"""The checks of a conversion. `trials` chooses the inputs, `kernels`, `conversion` and `export` each hold one thing
against another on them, and `findings` says what a difference means.
"""
