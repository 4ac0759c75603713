"""Synthetic scenes with exact labels, for features that the public clouds lack. Lengths are in metres."""

from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from scipy.ndimage import map_coordinates
from scipy.spatial import cKDTree

from pipeline.formats.classes import BRIDGE, BUILDING, GROUND, HIGH_VEGETATION, OBJECT, WATER
from pipeline.spatial.columns import XY

UNKNOWN = 0  # The class of a point whose kind of object is not labelled.
SCENE_KINDS = ("bare", "town", "forest", "both") * 2 + (
    "town",
    "bare",
    "yard",
    "embankment",
    "water",
    "canopy",
)


class LabelledCloud(NamedTuple):
    """Points of shape (n, 3), each with its class and its height above the ground."""

    points: np.ndarray
    targets: np.ndarray  # 1 for ground, -1 for non-ground, and 0 for unlabelled.
    heights: np.ndarray  # Above the true ground.
    classes: np.ndarray  # LAS classes, with all vegetation in `HIGH_VEGETATION`.
    returns: np.ndarray  # (n, 2): the return number and the pulse's return count.

    def select_points(self, selection: np.ndarray) -> LabelledCloud:
        """Return the points that `selection`, a mask or an array of indices, selects."""
        return LabelledCloud(*(values[selection] for values in self))


class Scene:
    """A square of this `side`, with the heights of the `ground` and of the objects on it at `xy` (n, 2)."""

    def __init__(self, xy: np.ndarray, ground: np.ndarray, side: float) -> None:
        self.xy, self.ground, self.side = xy, ground, side
        self.top, self.classes = ground.copy(), np.full(len(xy), GROUND, np.uint8)

    def add_object(self, rows: np.ndarray, heights: np.ndarray | float, point_class: int) -> None:
        """Give the points at the indices `rows` the `heights` and `point_class`, where that raises them."""
        self.classes[rows[heights > self.top[rows] + 0.01]] = point_class
        self.top[rows] = np.maximum(self.top[rows], heights)

    def move_ground(self, change: np.ndarray) -> None:
        """Add `change`, of shape (n,), to the ground and to everything on it."""
        self.ground += change
        self.top += change


def draw_log_uniform(rng: Generator, low: float, high: float) -> float:
    """Draw a number between `low` and `high` whose logarithm is uniform."""
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def transform_randomly(xy: np.ndarray, rng: Generator, side: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the coordinates of `xy` along and across a random direction.

    The origin is random, in a square of this `side`.
    """
    angle = rng.choice([0, rng.uniform(0, 2 * np.pi)], p=[0.2, 0.8])
    x, y = (xy - rng.uniform(0, side, 2)).T
    return x * np.cos(angle) + y * np.sin(angle), y * np.cos(angle) - x * np.sin(angle)


def generate_hills(
    xy: np.ndarray, rng: Generator, steepness: float, min_wavelength: float = 12
) -> np.ndarray:
    """Return heights at `xy`: a sum of waves from 600 m down to `min_wavelength`, scaled by `steepness`.

    Some waves are folded into ridges and gullies.
    """
    z = np.zeros(len(xy))
    for wavelength in np.geomspace(600, min_wavelength, 9):
        along, across = transform_randomly(xy, rng, wavelength)
        wave = np.sin(2 * np.pi * along / wavelength + np.sin(4 * across / wavelength))
        wave = [wave, wave, np.abs(wave), -np.abs(wave), np.tanh(3 * wave) / 2][rng.integers(5)]
        z += steepness * rng.random() * wavelength / 14 * min(wavelength / 60, 1) ** 0.5 * wave
    return z


def generate_earthworks(xy: np.ndarray, rng: Generator, side: float, feature_count: int) -> np.ndarray:
    """Return the heights at `xy` of `feature_count` ground features in a square of this `side`.

    Each is a cliff, a quarry, terraces, a levee, a ditch or a heap.
    """
    z = np.zeros(len(xy))
    for kind in rng.choice(["cliff", "quarry", "terraces", "levee", "ditch", "heap"], feature_count):
        along, across = transform_randomly(xy, rng, side)
        line = across + rng.choice([0, 1]) * rng.uniform(1, 12) * np.sin(along / rng.uniform(8, 40))
        radius = np.hypot(along * rng.uniform(0.5, 1), line)
        if kind == "cliff":
            z += draw_log_uniform(rng, 1.5, 25) * np.clip(line / draw_log_uniform(rng, 0.02, 6), 0, 1)
        elif kind in ("quarry", "terraces"):
            benches = (radius if kind == "quarry" else line) / rng.uniform(7, 30)
            benches = np.clip(benches - rng.uniform(0, 2), 0, rng.integers(2, 6))
            rise = draw_log_uniform(rng, 3, 15) if kind == "quarry" else draw_log_uniform(rng, 0.8, 5)
            z += rise * (benches // 1 + np.clip(benches % 1 / draw_log_uniform(rng, 0.01, 0.3), 0, 1))
        elif kind == "heap":
            height = draw_log_uniform(rng, 2, 20)
            z += np.clip(rng.uniform(1, 2) * height - rng.uniform(0.4, 0.9) * radius, 0, height)
        else:
            height, slope, crest = (
                draw_log_uniform(rng, 1, 8),
                draw_log_uniform(rng, 0.3, 1.2),
                draw_log_uniform(rng, 0.7, 6),
            )
            bank = np.clip(height - slope * (np.abs(line) - crest), 0, height)
            z += bank if kind == "levee" else -bank / 2
    return z


def generate_smooth_noise(xy: np.ndarray, rng: Generator, length: float) -> np.ndarray:
    """Return smooth noise at `xy`, of correlation `length` and a standard deviation of about 1."""
    cells = (xy - xy.min(axis=0)).T / length
    return map_coordinates(rng.normal(size=cells.max(axis=1).astype(int) + 2), cells, order=2, mode="nearest")


def roughen_terrain(xy: np.ndarray, z: np.ndarray, rng: Generator) -> np.ndarray:
    """Return the heights `z` at `xy` with rough patches and, in half of the calls, terraces."""
    if rng.random() < 0.5:
        rise, sharpness = draw_log_uniform(rng, 1, 9), draw_log_uniform(rng, 1.5, 30)
        steps = z / rise + rng.uniform(0, 0.3) * generate_smooth_noise(xy, rng, draw_log_uniform(rng, 10, 40))
        stepped = z + rise * (np.clip((steps % 1 - 0.5) * sharpness, -0.5, 0.5) - (steps % 1 - 0.5))
        z = z + (stepped - z) * np.clip(rng.uniform(0, 1.5) + generate_smooth_noise(xy, rng, 50), 0, 1)
    for length in (draw_log_uniform(rng, 1.5, 5), draw_log_uniform(rng, 5, 14)):
        patches = np.clip(
            generate_smooth_noise(xy, rng, draw_log_uniform(rng, 15, 70)) + rng.uniform(-1, 0.7), 0, 1
        )
        z = z + patches * length * draw_log_uniform(rng, 0.01, 0.2) * generate_smooth_noise(xy, rng, length)
    return z


def add_buildings(scene: Scene, rng: Generator) -> None:
    """Add houses, blocks with courtyards or podiums, cars and warehouses to `scene`."""
    side = scene.side
    sizes = [draw_log_uniform(rng, 3, 25) for _ in range(int(side**2 / draw_log_uniform(rng, 700, 6000)))]
    sizes += [rng.uniform(0.1, 0.35) * min(side, 240)] * int(rng.integers(2) if side < 200 else 2)
    cars = [-rng.uniform(1.5, 4) for _ in range(len(sizes))]
    for size in sizes + cars:
        along, across = transform_randomly(scene.xy, rng, side)
        half_length, half_width = abs(size), abs(size) * (rng.uniform(0.4, 1) if size > 0 else 0.4)
        inside = np.flatnonzero((np.abs(along) < half_length) & (np.abs(across) < half_width))
        if not len(inside) or np.ptp(scene.ground[inside]) > 12:
            continue
        along, across, ground_heights = along[inside], across[inside], scene.ground[inside]
        if size < 0:
            scene.add_object(inside, ground_heights + size * -rng.uniform(0.6, 0.8), OBJECT)
            continue
        eaves = np.quantile(ground_heights, rng.uniform(0.7, 1)) + draw_log_uniform(
            rng, 2.5 if size < 30 else 5, 18
        )
        roof = eaves + rng.choice([0, 1]) * min(rng.uniform(0.1, 0.9), 5 / half_width) * (
            half_width - np.abs(across)
        )
        roof += (rng.random() < 0.4) * rng.uniform(1, 6) * (along > rng.uniform(-half_length, half_length))
        is_core = (np.abs(along) < half_length - 8) & (np.abs(across) < half_width - 8)
        # The core is a courtyard, a tower on a podium, or part of the roof.
        core = [ground_heights, roof + rng.uniform(4, 30), roof][rng.choice(3, p=[0.25, 0.15, 0.6])]
        scene.add_object(inside, np.where(is_core, core, roof), BUILDING)


def add_bridge(scene: Scene, rng: Generator) -> None:
    """Cut a channel into the ground of `scene` or raise two ramps on it, and add a deck across the gap."""
    along, across = transform_randomly(scene.xy - 0.2 * scene.side, rng, 0.6 * scene.side)
    span, width, height = draw_log_uniform(rng, 6, 45), draw_log_uniform(rng, 2.5, 13), rng.uniform(4, 10)
    gap = np.clip((span - np.abs(along)) * draw_log_uniform(rng, 0.35, 5), 0, height)
    if rng.random() < 0.5:
        deck, change = scene.ground.copy(), -gap
    else:
        road = np.clip(height - 0.07 * (np.abs(along) - span), 0, height)
        deck = scene.ground + road
        change = np.clip(road - gap - 0.6 * np.maximum(np.abs(across) - width, 0), 0, None)
    scene.move_ground(change)
    rows = np.flatnonzero((np.abs(across) < width) & (gap > 0))
    has_parapet = (np.abs(across[rows]) > width - 0.4) & (rng.random(len(rows)) < rng.uniform(-0.5, 1))
    scene.add_object(rows, deck[rows] + has_parapet, BRIDGE)


def add_embankment(scene: Scene, rng: Generator) -> None:
    """Raise a flat-topped embankment that runs from one edge of `scene` to another."""
    along, across = transform_randomly(scene.xy - 0.2 * scene.side, rng, 0.6 * scene.side)
    across += rng.choice([0, 1]) * rng.uniform(0, 15) * np.sin(along / rng.uniform(40, 120))
    height, slope, crest = rng.uniform(2, 12), rng.uniform(0.5, 1.6), draw_log_uniform(rng, 2, 12)
    scene.move_ground(np.clip(height - slope * (np.abs(across) - crest), 0, height))


def add_stockpiles(scene: Scene, rng: Generator) -> None:
    """Add cones, ridges, and piles that lean on the three walls of a bay, to the ground of `scene`."""
    for _ in range(min(int(scene.side**2 / 200) + 3, 30)):
        along, across = transform_randomly(scene.xy, rng, scene.side)
        height, slope = draw_log_uniform(rng, 1.3, 5), rng.uniform(0.55, 0.95)
        if rng.random() < 0.75:
            radius = np.hypot(np.maximum(np.abs(along) - max(rng.uniform(-10, 6), 0), 0), across)
            scene.move_ground(np.maximum(height - slope * radius, 0))
            continue
        depth, half_width, thickness = rng.uniform(6, 18), rng.uniform(2.5, 9), rng.uniform(0.3, 1)
        is_bay = (np.abs(across) < half_width) & (along > 0) & (along < depth)
        is_wall = (np.abs(across) < half_width + thickness) & (along > 0) & (along < depth + thickness)
        rows = np.flatnonzero(is_wall & ~is_bay)
        scene.add_object(rows, scene.ground[rows] + height + rng.uniform(0, 1.2), OBJECT)
        scene.move_ground(is_bay * np.clip(slope * (along - max(rng.uniform(-3, 3), 0)), 0, height))


def add_closed_canopy(scene: Scene, rng: Generator) -> None:
    """Add a wood as photogrammetry sees it: a surface of crowns that slopes to the ground at its edge."""
    along, across = transform_randomly(scene.xy - 0.15 * scene.side, rng, 0.7 * scene.side)
    inset = rng.uniform(0.12, 0.4) * scene.side - np.hypot(along * rng.uniform(0.6, 1), across)
    inset += max(rng.uniform(-2, 4), 0) * generate_smooth_noise(scene.xy, rng, rng.uniform(5, 20))
    rows = np.flatnonzero(inset > 0)
    radius, height = rng.uniform(2.5, 6), draw_log_uniform(rng, 6, 25)
    stems = rng.uniform(0, scene.side, (int((scene.side / radius) ** 2 * rng.uniform(0.5, 2.5)) + 3, 2))
    distances, nearest = cKDTree(stems).query(scene.xy[rows], 3)
    sizes = 1 + rng.uniform(0.1, 0.3) * rng.uniform(-1, 1, len(stems))
    crowns = (sizes[nearest] * (1 - rng.uniform(0.15, 0.5) * (distances / radius) ** 2)).max(axis=1)
    canopy = height * np.maximum(crowns, rng.uniform(0.4, 0.7))
    edge = np.minimum(inset[rows] / (height * rng.uniform(0.12, 0.7)), 1)
    scene.add_object(rows, scene.ground[rows] + edge * canopy, HIGH_VEGETATION)


def add_water(scene: Scene, rng: Generator) -> np.ndarray:
    """Flood a lake, a river or a polder's ditches in `scene`, and return a mask of the measured points."""
    along, across = transform_randomly(scene.xy, rng, scene.side)
    across += rng.uniform(0, 15) * np.sin(along / rng.uniform(15, 60))
    inset = [
        rng.uniform(0.1, 0.5) * scene.side - np.hypot(along * rng.uniform(0.4, 1), across),
        draw_log_uniform(rng, 3, 40) - np.abs(across),
        rng.uniform(1, 4) - np.abs(across % 40 - 20),
    ][rng.choice(3, p=[0.5, 0.4, 0.1])]
    is_water = inset > 0
    if not 0 < is_water.mean() < 0.8:
        return np.ones(len(inset), bool)
    level = scene.ground[inset > -5].min() - draw_log_uniform(rng, 0.1, 2)
    bank = level + np.maximum(-inset, 0) * draw_log_uniform(rng, 0.08, 1.5)
    waves = draw_log_uniform(rng, 0.002, 0.04) * generate_smooth_noise(scene.xy, rng, rng.uniform(1, 5))
    scene.move_ground(np.minimum(scene.ground, bank) + is_water * waves - scene.ground)
    scene.classes[is_water] = WATER
    patchiness = rng.uniform(0, 2) * generate_smooth_noise(scene.xy, rng, rng.uniform(8, 40))
    has_return: np.ndarray = rng.random(len(inset)) < draw_log_uniform(rng, 0.05, 2) * np.exp(patchiness)
    return has_return | ~is_water


def add_waterfront(scene: Scene, rng: Generator) -> np.ndarray:
    """Add a sea with waves, or a river with bridges, to `scene`. Return a mask of the measured points."""
    xy, is_sea = scene.xy, rng.random() < 0.35
    along, across = transform_randomly(xy - 0.3 * scene.side, rng, 0.4 * scene.side)
    across += rng.uniform(0, 8) * generate_smooth_noise(xy, rng, rng.uniform(20, 60))
    inset = (
        across + rng.uniform(0, 0.4) * scene.side
        if is_sea
        else draw_log_uniform(rng, 0.04, 0.3) * scene.side - np.abs(across)
    )
    is_water, level = inset > 0, scene.ground.min() - draw_log_uniform(rng, 0.5, 30 if is_sea else 7)
    waves = draw_log_uniform(rng, 0.01, 0.2 if is_sea else 0.04) * generate_smooth_noise(
        xy, rng, rng.uniform(1, 7)
    )
    bank = level - np.minimum(inset, 0) * draw_log_uniform(rng, 0.2, 5) + is_water * waves
    scene.move_ground(np.minimum(bank - scene.ground, 0))
    scene.classes[is_water] = WATER
    for _ in range(0 if is_sea else rng.integers(1, 3)):
        offsets = np.abs(along + rng.normal(0, 0.3) * across - rng.uniform(-0.3, 0.3) * scene.side)
        outside, land = offsets - draw_log_uniform(rng, 1.5, 10), -inset - rng.uniform(0, 8)
        deck = max(level + rng.uniform(2.5, 8), np.quantile(scene.ground[np.abs(land) < 15], 0.8))
        deck += rng.uniform(0, 0.04) * np.minimum(-land, 20) - 0.03 * np.maximum(land, 0)
        ramp = deck - 0.7 * np.maximum(outside, 0) + draw_log_uniform(rng, 0.7, 10) * np.minimum(land, 0)
        scene.move_ground(np.maximum(ramp - scene.ground, 0) * ~is_water * (scene.classes != BRIDGE))
        rows = np.flatnonzero((outside < 0) & (land < 0))
        has_parapet = (outside[rows] > -0.4) & (rng.random(len(rows)) < rng.uniform(-0.3, 0.8))
        scene.add_object(rows, deck[rows] + has_parapet * rng.random(len(rows)), BRIDGE)
    # Water reflects best at nadir, and in patches that face the scanner.
    patchiness = rng.uniform(0, 1.5) * generate_smooth_noise(xy, rng, draw_log_uniform(rng, 0.7, 5))
    patchiness -= np.abs(transform_randomly(xy, rng, scene.side)[0]) / draw_log_uniform(rng, 20, 300)
    has_return = rng.random(len(xy)) < draw_log_uniform(rng, 0.1, 1) * np.exp(patchiness)
    has_return &= is_sea or rng.random() < 0.6
    is_measured: np.ndarray = has_return | (scene.classes != WATER)
    return is_measured


def add_vegetation(scene: Scene, rng: Generator, *, is_solid: bool) -> None:
    """Add shrubs and trees to `scene`. Unless `is_solid`, a pulse may enter a crown or pass through it."""
    xy, side, rows = scene.xy, scene.side, np.flatnonzero(scene.classes != WATER)
    for radius, height in (
        (draw_log_uniform(rng, 0.7, 2.5), draw_log_uniform(rng, 0.7, 3)),
        (rng.uniform(2, 7), draw_log_uniform(rng, 5, 35)),
    ):
        stems = rng.uniform(0, side, (int(side**2 / radius**2 * draw_log_uniform(rng, 0.01, 0.6)) + 2, 2))
        growth = generate_hills(stems, rng, 1, 30) - generate_hills(stems, rng, 1, 30)
        stems = stems[growth >= np.quantile(growth, rng.uniform(0.25 * is_solid, 0.7))]
        distance, nearest = cKDTree(stems).query(xy)
        sizes = rng.uniform(0.6, 1.3, len(stems))[nearest]
        relative_distance = distance / (radius * sizes)
        crown = height * sizes * (1 - rng.uniform(0.3, 0.8) * relative_distance**2)
        if not is_solid:
            crown *= np.maximum(
                1 - rng.exponential(rng.uniform(0.05, 0.4), len(xy)), rng.uniform(0.05, 0.4, len(xy))
            )
            crown *= rng.random(len(xy)) > rng.choice(
                [draw_log_uniform(rng, 0.02, 0.3), rng.uniform(0.2, 0.8)]
            )
        scene.add_object(rows, (scene.ground + crown * (relative_distance < 1))[rows], HIGH_VEGETATION)


def add_outliers(cloud: LabelledCloud, rng: Generator) -> LabelledCloud:
    """Return `cloud` with some points moved far down, singly and in clusters, and five moved far up."""
    point_count = len(cloud.points)
    shifts = (rng.random(point_count) < draw_log_uniform(rng, 1e-4, 1e-2)) * (
        -1 - rng.exponential(draw_log_uniform(rng, 1, 15), point_count)
    )
    for centre in cloud.points[rng.integers(point_count, size=rng.integers(6))]:
        is_in_cluster = np.hypot(*(cloud.points - centre)[:, XY].T) < draw_log_uniform(rng, 1, 7)
        is_in_cluster &= rng.random(point_count) < rng.uniform(0.1, 0.7)
        shifts[is_in_cluster] = -draw_log_uniform(rng, 2, 30) + rng.normal(
            0, draw_log_uniform(rng, 0.05, 2), is_in_cluster.sum()
        ).clip(max=1)
    shifts[rng.integers(point_count, size=5)] = rng.uniform(40, 150, 5)
    heights = np.where(shifts != 0, shifts, cloud.heights)
    points = cloud.points + np.outer(heights - cloud.heights, [0, 0, 1])
    targets, classes = np.where(shifts != 0, -1, cloud.targets), np.where(shifts != 0, OBJECT, cloud.classes)
    return LabelledCloud(points, targets, heights, classes, cloud.returns)


def generate_xy(rng: Generator, side: float, density: float) -> np.ndarray:
    """Return locations in a square of this `side`, with `density` points per square metre.

    They are random, on a grid or along scan lines, and may surround a lake with no returns.
    """
    if rng.random() < 0.5:
        xy = rng.uniform(0, side, (int(side**2 * density), 2))
    else:
        stretch, spacing = rng.choice([1, 1, 1.6]), density**-0.5
        x, y = np.meshgrid(np.arange(0, side, spacing * stretch), np.arange(0, side, spacing / stretch))
        xy = np.column_stack([x.ravel(), y.ravel()]) + rng.normal(
            0, rng.choice([0, 0.2]) * spacing, (x.size, 2)
        )
    return xy[np.hypot(*transform_randomly(xy, rng, side)) > side * rng.uniform(-0.4, 0.25)]


def generate_landscape(rng: Generator, kind: str, side: float, density: float) -> Scene:
    """Return the bare ground of a scene of this `kind` and `side`, with `density` points per square metre."""
    xy = generate_xy(rng, side, density)
    if kind in ("yard", "embankment", "water", "canopy", "waterfront"):
        steepness = draw_log_uniform(rng, 0.002, 0.3 if kind == "canopy" else 0.12) * (rng.random() < 0.85)
        return Scene(xy, generate_hills(xy, rng, steepness, draw_log_uniform(rng, 10, 60)), side)
    steepness = draw_log_uniform(rng, 0.01, 0.4) if kind == "town" else draw_log_uniform(rng, 0.03, 1.3)
    ground = generate_hills(xy, rng, steepness, draw_log_uniform(rng, 6, 30))
    ground += transform_randomly(xy, rng, side)[0] * min(steepness, 0.7) * rng.uniform(0, 1.3)
    ground += generate_earthworks(xy, rng, side, rng.integers(1, 5) if kind == "bare" else rng.integers(3))
    scene = Scene(xy, roughen_terrain(xy, ground, rng) if rng.random() < 0.65 else ground, side)
    for _ in range(rng.integers(3) if kind == "town" else int(steepness < 0.25 and rng.random() < 0.5)):
        add_bridge(scene, rng)
    return scene


def generate_scene(seed: int, kind: str | None = None) -> LabelledCloud:
    """Return a scene of this `kind`, or of the one in `SCENE_KINDS` that `seed` selects. Some are large."""
    rng, kind = np.random.default_rng(seed), kind or SCENE_KINDS[seed % len(SCENE_KINDS)]
    is_dense = rng.random() < {"forest": 0.5, "canopy": 0.6, "yard": 0.9, "waterfront": 0.6}.get(kind, 0.2)
    density = draw_log_uniform(rng, 3, 60) if is_dense else draw_log_uniform(rng, 0.12, 3)
    density = max(density, 1) if kind in ("yard", "canopy") else density
    cell_count = draw_log_uniform(rng, 3000, 12_000) if seed % 17 else rng.uniform(40_000, 70_000)
    side = float(np.sqrt(min(cell_count / min(density, 1.2), 8 * cell_count / density)))
    scene = generate_landscape(rng, kind, side, density)
    has_return = add_water(scene, rng) if kind == "water" else np.ones(len(scene.xy), bool)
    if kind == "waterfront":
        has_return = add_waterfront(scene, rng)
    if kind == "embankment":
        add_embankment(scene, rng)
        # A gap between strips may cut it.
        has_return = np.abs(transform_randomly(scene.xy, rng, side)[0]) > side * rng.uniform(-0.1, 0.1)
    if kind == "yard":
        add_stockpiles(scene, rng)
    if kind == "canopy":
        add_closed_canopy(scene, rng)
    if kind in ("town", "both") or (
        kind in ("yard", "embankment", "water", "waterfront") and rng.random() < 0.3
    ):
        add_buildings(scene, rng)
    is_solid = rng.random() < 0.3
    if kind in ("forest", "both") or (
        kind in ("town", "embankment", "water", "waterfront") and rng.random() < 0.4
    ):
        add_vegetation(scene, rng, is_solid=is_solid)
        rows = np.flatnonzero(is_dense & (rng.random(len(scene.xy)) < rng.uniform(-0.3, 0.7)))
        grass = rng.exponential(draw_log_uniform(rng, 0.08, 0.5), len(rows)) * (scene.classes[rows] != WATER)
        scene.add_object(rows, scene.ground[rows] + grass, HIGH_VEGETATION)
    heights, noise = scene.top - scene.ground, draw_log_uniform(rng, 0.003, 0.12)
    errors = rng.normal(size=(len(heights), 3)) * [*[rng.choice([0, 0.1, 0.3 / (1 + is_dense)])] * 2, noise]
    targets = np.where(heights < 0.01, 1, np.where(heights < (0.08 + 2 * noise if is_dense else 0.3), 0, -1))
    # A laser pulse that hits a crown often has a later return.
    returns = np.ones((len(heights), 2), np.uint8)
    if not (is_solid or kind == "canopy"):
        is_crown = (scene.classes == HIGH_VEGETATION) & (heights > 2)
        returns[:, 1] += rng.random(len(heights)) < np.where(is_crown, rng.uniform(0.3, 0.8), 0.002)
    points = np.column_stack([scene.xy, scene.top]) + errors
    if kind != "bare" and rng.random() < 0.1:
        has_return &= targets > 0  # Keep only the ground, with voids where objects were.
    cloud = LabelledCloud(points, targets, heights, scene.classes, returns).select_points(has_return)
    return add_outliers(cloud, rng) if rng.random() < 0.4 else cloud
