"""When a float32 sum is taken in two levels.

Equal terms all round the same way, so a running sum loses up to 1.5e-8 of itself for each. A long sum is
therefore cut into chains, whose results are added up.
"""

LONGEST_PLAIN_SUM = 1152  # loses at most 1.7e-5, within the bound of 2e-5
CHAIN = 512


def long_sum_defines(terms: float, terms_per_step: int = 1, chain: int = CHAIN) -> dict[str, int]:
    """For a kernel that would otherwise add `terms` in a row. Its CHAIN counts steps."""
    is_long = terms > LONGEST_PLAIN_SUM
    return {"LONG_SUM": is_long, "CHAIN": max(1, chain // terms_per_step) if is_long else 1}
