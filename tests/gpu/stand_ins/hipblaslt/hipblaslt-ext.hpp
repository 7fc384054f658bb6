#pragma once

#include "lt.h"

namespace hipblaslt_ext {

inline int getIndexFromAlgo(narrowcast::lt::Algorithm& algo) { return algo.index; }

}  // namespace hipblaslt_ext
