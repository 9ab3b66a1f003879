"""Products whose operands `offs` cuts into groups, along the rows or along K."""
