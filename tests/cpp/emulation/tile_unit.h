// AMX in software, written from the pseudocode in Intel's manual. Each thread has its own tiles.
// Where the hardware would fault, the process aborts with the reason.
#pragma once

#include <cstdint>

namespace emulation {

void ldtilecfg(const void* from);
void sttilecfg(void* to);
void tilerelease();
void tileloadd(int tile, const void* from, std::int64_t stride);
void tilestored(int tile, void* to, std::int64_t stride);
void tilezero(int tile);
void tdpbf16ps(int sums, int left, int right);

}  // namespace emulation
