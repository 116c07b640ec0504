"""The kinds of export. Each lists a file's frames without decoding them, and reads one when asked."""
