#include "common/tensor.h"

const char* hpkern::unavailable_reason() { return ""; }
