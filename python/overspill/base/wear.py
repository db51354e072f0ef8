"""How much of an SSD's life some writes use."""

RATED_BYTES = 1200 * 10**12  # usual for a consumer drive of 2 TB
DRIVE = "a drive rated for 1,200 TB"


def steps_in_life(written_bytes_per_step: float) -> int | None:
    return int(RATED_BYTES / written_bytes_per_step) if written_bytes_per_step > 0 else None
