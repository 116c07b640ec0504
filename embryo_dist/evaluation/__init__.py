"""Scoring embryos, measuring the scores, and the report."""

import logging

# It would announce its cache of fonts, and a home folder that it cannot write in.
logging.getLogger("matplotlib").setLevel(logging.ERROR)
