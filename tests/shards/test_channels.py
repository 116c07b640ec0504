import pickle
from dataclasses import replace

import numpy as np

from embryo_dist.shards.channels import converted
from embryo_dist.shards.reading import open_shards
from tests import packing


def test_converted_shards_reach_a_rank_converted(tmp_path):
    grey, rows = open_shards(packing.blobs(tmp_path, (4, 2, 2), channels=1)), np.arange(8)
    colour = converted(grey, replace(grey.manifest.preprocessing, colour=True, channels=3))
    sent = pickle.loads(pickle.dumps(colour))
    np.testing.assert_array_equal(sent.read(rows), grey.read(rows).repeat(3, axis=3))
