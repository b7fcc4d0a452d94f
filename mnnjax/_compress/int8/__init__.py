"""The scheme `Int8`, and the calibration of the fixed grids on which layers pass bytes to each other."""
