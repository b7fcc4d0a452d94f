"""The Strassen format: dense leaves, and limits on the recursion."""

from typing import ClassVar

from mnnjax._ops.dense.format import SavedTiles, TiledFormat
from mnnjax._ops.strassen.resource import StrassenResource, checked_depths


class SavedStrassen(SavedTiles[StrassenResource]):
    OPTIONS: ClassVar[dict[str, type]] = {"min_depth": int, "max_depth": int}
    RESOURCE = StrassenResource

    def check_options(self) -> None:
        checked_depths(self.where, self.spec, **self.options)


class StrassenFormat(TiledFormat[StrassenResource]):
    name = "strassen"
    resource_type = StrassenResource
    saved_form = SavedStrassen
    prefers_strassen = True

    def strassen_depths(self, resource: StrassenResource) -> tuple[int, int]:
        return resource.min_depth, resource.max_depth
