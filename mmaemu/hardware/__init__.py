"""Hardware as data: the records that describe a chip, the shipped chips, and the names that lead to them."""
