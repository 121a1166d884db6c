"""The parts of `meshrun evaluate`: finding the data, and scoring each kind of it."""
