#pragma once

#include "lt.h"

NC_NAME_LT(mcblas, MCBLAS);
