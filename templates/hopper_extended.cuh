// For tiles whose width is not among CUTLASS's usual ones. The others' atoms take longer to parse than all the rest.
#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED
#include "hopper.cuh"
