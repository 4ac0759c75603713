"""The points and fit settings that the S3 tests share."""

from tests.pipeline.servers import SMALL_TILES, format_flags
from tests.pipeline.support import compute_waves, sample_randomly

POINTS = sample_randomly(compute_waves, 6000, 70, 0.03)
FIT_FLAGS = format_flags(**SMALL_TILES, chunk_size=3000)
