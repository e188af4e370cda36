"""A program that has a released version of jitney store every kind of data, and then stops.

It is run as `python -m support.released VERSION SOURCE`, with that source first on PYTHONPATH.
So it may import only the public names of jitney. tests/test_release.py reads what it leaves.
"""
