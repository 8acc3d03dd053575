/* SHA-256 (FIPS 180-4), to check tokens. */
#pragma once
#include "base.h"

#define DIGEST_SIZE 32

void sha256(const uint8_t *data, size_t size, uint8_t digest[DIGEST_SIZE]);
