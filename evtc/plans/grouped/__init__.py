"""Many GEMMs in one launch: lists of operands, or operands that `offs` cuts into groups."""
