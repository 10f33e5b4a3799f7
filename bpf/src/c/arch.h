/*
 * Picks the header of the processor. Only those headers name a register, a calling convention or
 * the width of an address, and each defines the same names.
 */
#pragma once

#if defined(__TARGET_ARCH_x86)
#include "arch_x86.h"
#else
#error "pilotlight does not support this processor"
#endif
