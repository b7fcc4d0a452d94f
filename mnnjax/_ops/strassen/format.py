"""The Strassen format: dense leaves, and limits on the recursion."""

from typing import ClassVar

from mnnjax._ops.dense.format import SavedTiles, TiledFormat
from mnnjax._ops.strassen.resource import DEEPEST, StrassenResource
from mnnjax._weight_spec import whole_number


class SavedStrassen(SavedTiles[StrassenResource]):
    OPTIONS: ClassVar[dict[str, type]] = {"min_depth": int, "max_depth": int}
    RESOURCE = StrassenResource

    def check_options(self) -> None:
        whole_number(self.where, "max_depth", self.options["max_depth"], 0, DEEPEST)
        whole_number(self.where, "min_depth", self.options["min_depth"], 0, self.options["max_depth"])
        if not self.spec.is_pointwise:
            raise ValueError(
                f"{self.where}: a Strassen resource is 1x1 without groups, but this is {self.spec}."
            )


class StrassenFormat(TiledFormat[StrassenResource]):
    name = "strassen"
    resource_type = StrassenResource
    saved_form = SavedStrassen
    prefers_strassen = True

    def strassen_depths(self, resource: StrassenResource) -> tuple[int, int]:
        return resource.min_depth, resource.max_depth
