"""From an export to the moments to cut: listing -> index, with pattern and times -> moments.

Each kind of file has a module, which is named in `listing.SOURCES` and has:

    SUFFIXES               the endings of its files, in lower case
    frames(named, source)  yields a file's frames without decoding them; `named` is what the path says
    read(frame, colour)    returns one frame's pixels: [H, W, 3] RGB if `colour`, else [H, W]

Both raise `Unreadable` for a damaged file. Tars name their own members, and slides are read by the tiler.
"""
