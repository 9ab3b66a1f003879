"""How much a function may ask of the frontend. Past these it is refused quickly; below them time is linear."""

MAX_NODES = 100_000  # in the graph; an op is one to a few
MAX_UNROLLING = 50_000  # loop iterations and helper calls, all together
MAX_WHILE = 2_000  # iterations of one `while`, so that one which never ends is refused long before MAX_NODES
MAX_DEPTH = 48  # helpers within helpers
MAX_INT_BITS = 1 << 16  # of a static `**` or `<<`
