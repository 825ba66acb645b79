"""Small random networks, converted and then run on a backend against the reference.

`network` draws and simplifies them, `layers` builds their graphs, `tolerance` says how far a right result may be from
the reference's, and `trial` runs one and shrinks it if it fails.
"""
