"""The values of a water mask, and the thresholds of water detection."""

from typing import NamedTuple

# Open water is flattened. On the shore the surface is only clamped to the level, so that the waterline is a
# contour of the surface and does not follow cell edges.
LAND, SHORE, OPEN_WATER = range(3)


class WaterParameters(NamedTuple):
    """The thresholds of water detection. Heights are in metres, and lengths in cells.

    Evidence is in units of one cell of shore that is at the level and has a bank. The values were chosen on
    synthetic lakes, and on the water and the voids of real surveys.
    """

    # The cell size in point spacings, at which only 2% of cells are empty by chance.
    cell_spacings: float = 2.0
    # The minimum cell size in metres keeps dense surveys cheap, and the measured bank at least 6 m wide.
    min_cell_size: float = 1.0
    # A cell is covered if its lowest non-ground return is this far above the surrounding land. Returns from
    # water are lower, and most roofs, decks and trees are higher.
    min_cover_height: float = 0.5
    # The side of the squares in which the surrounding land's height is averaged.
    land_block_size: int = 8
    # Waves and noise keep a return from water within this height of the level.
    wave_height: float = 0.3
    # The second differences of a roof's lowest returns are under this height, and those of trees are not.
    max_roof_roughness: float = 0.5
    # A pad extends this far beyond the smooth part of its roof, under the eaves and the adjoining trees.
    eave_width: int = 6
    # Gaps of this radius between class 9 returns are also water.
    return_gap_radius: float = 3.0

    # Noise puts this fraction of a shore below the level. The rest is slightly up the bank.
    foot_quantile: float = 0.25
    # The same under cover, where the first ground may be the top of the bank.
    hidden_quantile: float = 0.06
    # The minimum number of cells with class 9, so that one wrong return cannot set a level.
    min_return_count: int = 3
    # A body is a lake unless its steps, at this cost for each cell of their length, fit its samples better.
    variation_cost: float = 2.0
    # Returns replace the shore's foot within this many edges of the graph. Each cell of them has a weight.
    return_hop_count: int = 4
    return_weight: float = 0.02
    # A step of the level is a dam from this height. Lower steps are smoothed by a membrane of this stiffness.
    dam_height: float = 0.5
    stiffness: float = 20.0
    # The minimum standard deviation of a level, since no survey's datum is more accurate.
    min_deviation: float = 0.01

    # A bank rises by this height plus the noise.
    min_bank_rise: float = 0.06
    # A shore is at the level within this tolerance, plus the noise, plus a fraction of its bank's rise.
    shore_tolerance: float = 0.1
    rise_fraction: float = 0.15
    # A body's shore may scatter by more tolerances, up to this fraction of its area over its perimeter.
    max_scatter: float = 0.3
    # The evidence against water of any other shore, and of an edge of the water across an open void.
    dry_shore_cost: float = 2.0
    open_edge_cost: float = 1.5
    # The same where cover or the survey's edge hides the shore, and the evidence of a covered cell.
    hidden_edge_cost: float = 0.3
    cover_cost: float = 0.02
    # The least evidence for a body, and its least area in square metres.
    min_evidence: float = 18.0
    min_area: float = 50.0

    # A shore is walled if most of it rises by this many cell widths within one cell of the water.
    min_wall_gradient: float = 0.75
    # How far the shore extends over land.
    shore_width: int = 2
    # On the shore, heights within this many of the level's deviations are water, up to the maximum, so that
    # noise leaves no specks of land.
    ripple_deviations: float = 3.0
    max_ripple_height: float = 0.05


WATER_PARAMETERS = WaterParameters()
