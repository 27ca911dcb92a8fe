// Judges what nvcc printed about each kernel, which the build keeps as <object>.resources, and
// holds the plans to it.
//
//   kernel_resources ARCHITECTURES OBJECT...    with architectures such as 80,90
#include <cxxabi.h>
#include <gtest/gtest.h>

#include <cstdlib>
#include <fstream>
#include <memory>
#include <set>
#include <sstream>

#include "core/text.h"
#include "ops/mx/matmul/cuda/backward_plan.h"
#include "support/known_gpus.h"

namespace tilewright::test {
namespace {

using namespace mx::on_cuda;

struct Compiled {
  std::string name;  ///< Demangled.
  int architecture = 0;
  int registers = -1;
  int local_bytes = -1;
  int static_shared_bytes = 0;
};

struct Report {
  std::string object;
  std::vector<std::string> complaints;
  std::vector<Compiled> kernels;
};

std::set<int> architectures;
std::vector<Report> reports;

bool has(const std::string& whole, std::string_view part) {
  return whole.find(part) != std::string::npos;
}

/// Sets `number` to the one that stands before `words` in `line`, if they are there.
void read_before(const std::string& line, std::string_view words, int& number) {
  const std::size_t end = line.find(words);
  if (end != std::string::npos) number = std::stoi(line.substr(line.rfind(' ', end - 1)));
}

std::string demangled(const std::string& symbol) {
  const std::unique_ptr<char, void (*)(void*)> name(
      abi::__cxa_demangle(symbol.c_str(), nullptr, nullptr, nullptr), std::free);
  return name ? name.get() : symbol;
}

Report read_report(const std::string& object) {
  Report report{object, {}, {}};
  std::ifstream file(object + ".resources");
  for (std::string line; std::getline(file, line);) {
    if (has(line, "warning") || has(line, "Potential Performance Loss")) {
      report.complaints.push_back(line);
    } else if (has(line, "Compiling entry function '")) {
      const std::size_t first = line.find('\'') + 1;
      report.kernels.push_back({demangled(line.substr(first, line.find('\'', first) - first)),
                                std::stoi(line.substr(line.rfind("'sm_") + 4))});
    } else if (!report.kernels.empty()) {
      // The figures of any subroutine follow those of its kernel.
      Compiled& kernel = report.kernels.back();
      if (kernel.registers >= 0) continue;
      read_before(line, " bytes stack frame", kernel.local_bytes);
      read_before(line, " bytes smem", kernel.static_shared_bytes);
      read_before(line, " registers", kernel.registers);
    }
  }
  return report;
}

/// Returns the kernels of one source file whose names have `part`, and fails if there are none.
std::vector<Compiled> kernels_named(std::string_view file, const std::string& part,
                                    int architecture) {
  std::vector<Compiled> found;
  for (const Report& report : reports) {
    if (!has(report.object, file)) continue;
    for (const Compiled& kernel : report.kernels) {
      if (kernel.architecture == architecture && has(kernel.name, part)) found.push_back(kernel);
    }
  }
  EXPECT_FALSE(found.empty()) << file << " has no " << part << " for sm_" << architecture;
  return found;
}

/// Returns the architecture whose machine code `gpu` runs, or zero if it would compile the PTX.
int architecture_for(const KnownGpu& gpu) {
  int best = 0;
  for (const int architecture : architectures) {
    if (architecture / 10 == gpu.capability / 10 && architecture <= gpu.capability) {
      best = architecture;
    }
  }
  return best;
}

/// Each quarter of a multiprocessor has 16384 registers, and gives them to warps in units of 256.
void expect_resident(int64_t planned, const cuda::Launch& launch, const KnownGpu& gpu,
                     std::string_view file, const std::string& part) {
  if (architecture_for(gpu) == 0) return;
  for (const Compiled& kernel : kernels_named(file, part, architecture_for(gpu))) {
    SCOPED_TRACE(text(kernel.name, " with ", kernel.registers, " registers on ", gpu.name));
    const int64_t warps = 4 * (16384 / round_up(int64_t{kernel.registers} * cuda::warp_size, 256));
    EXPECT_GE(planned, 1);
    EXPECT_LE(planned, warps * cuda::warp_size / (int64_t{launch.threads} * launch.groups));
    EXPECT_LE(planned, gpu.room_for(launch, kernel.static_shared_bytes));
  }
}

std::string as_argument(MXFormat format) {
  return text("(tilewright::MXFormat)", static_cast<int>(format), '>');
}

TEST(KernelResources, NvccNeitherWarnsNorSerialisesAWgmma) {
  ASSERT_FALSE(reports.empty());
  for (const Report& report : reports) {
    EXPECT_EQ(report.complaints, std::vector<std::string>{}) << report.object;
  }
}

TEST(KernelResources, EveryFileHasItsArchitectures) {
  for (const Report& report : reports) {
    std::set<int> found;
    for (const Compiled& kernel : report.kernels) found.insert(kernel.architecture);
    EXPECT_EQ(found, has(report.object, "/cuda/hopper/") ? std::set{90} : architectures)
        << report.object;
  }
}

// Local memory holds spills, and arrays that are indexed at run time.
TEST(KernelResources, NoKernelHasMuchLocalMemory) {
  constexpr int allowance = 48;
  for (const Report& report : reports) {
    for (const Compiled& kernel : report.kernels) {
      EXPECT_TRUE(kernel.local_bytes >= 0 && kernel.local_bytes <= allowance)
          << kernel.name << " has " << kernel.local_bytes << " bytes on sm_" << kernel.architecture;
    }
  }
}

// These tiles trade registers between warpgroups, and would wait for ever with fewer.
TEST(KernelResources, LargeAndFoldedHopperTilesStartWith168Registers) {
  for (std::size_t tile = 0; tile < hopper_tiles.size(); ++tile) {
    if (hopper_tiles[tile].tokens <= 128 && !hopper_tiles[tile].folded) continue;
    for (const Compiled& kernel : kernels_named("wgmma_matmul", text("Tile<", tile, ','), 90)) {
      EXPECT_EQ(kernel.registers, 168) << kernel.name;
    }
  }
}

TEST(KernelResources, AsManyBlocksAreResidentAsPlansAssume) {
  for (const KnownGpu& known : known_gpus) {
    const cuda::Gpu gpu = known.gpu();
    expect_resident(pack_room(gpu) / gpu.multiprocessors, pack_launch(1, 1, 1), known,
                    "pack_activations", "pack<");
    for (const MXFormat format : mx::all_formats) {
      for (PortableChoice choice; choice.tile < std::ssize(portable_tiles); ++choice.tile) {
        expect_resident(choice.resident(format, gpu), choice.launch(1), known, "portable_matmul",
                        text("Tile<", choice.tile, ">, ", as_argument(format)));
      }
      for (const BackwardTile& tile : {narrow_backward_tile, wide_backward_tile}) {
        const CudaBackwardPlan plan{.work = {1, tile.tokens, 1, 1, format}};
        expect_resident(plan.resident(gpu), plan.launches(1).multiply, known, "portable_backward",
                        text("Layout<", tile.tokens, ", ", as_argument(format)));
      }
    }
  }
}

}  // namespace
}  // namespace tilewright::test

int main(int count, char** arguments) {
  using namespace tilewright::test;
  ::testing::InitGoogleTest(&count, arguments);
  std::istringstream list(count > 1 ? arguments[1] : "");
  for (std::string item; std::getline(list, item, ',');) architectures.insert(std::stoi(item));
  for (int i = 2; i < count; ++i) reports.push_back(read_report(arguments[i]));
  return RUN_ALL_TESTS();
}
