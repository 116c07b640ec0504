"""Pages and their figures."""

import logging

# It would announce its cache of fonts, and a home folder that it cannot write in.
logging.getLogger("matplotlib").setLevel(logging.ERROR)
