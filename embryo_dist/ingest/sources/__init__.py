"""From an export to the moments to cut: listing -> index, with pattern and times -> moments.

Each kind of export has a module that lists a file's frames without decoding them, and reads one when asked.
"""
