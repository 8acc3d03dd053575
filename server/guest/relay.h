/* Carries any number of connections to the guest over stdin and stdout. */
#pragma once
#include "base.h"

_Noreturn void relay(const char *address);
