"""One loop, and the objectives, batches and checkpoints that it is given."""

import os

# torch reads this when it first allocates. Without huge pages, a fifth of a CPU step goes on page faults.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
