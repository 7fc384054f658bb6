// A stand-in, with the names that MetaX's mcTVM uses.
#pragma once

#include "lt.h"

constexpr auto MACA_R_32F = narrowcast::lt::kR32F;
constexpr auto MACA_R_16F = narrowcast::lt::kR16F;
constexpr auto MACA_R_16BF = narrowcast::lt::kR16BF;
